"""What a release has promised to every later one."""

import inspect
import shutil
from pathlib import Path
from typing import get_args

import pytest
from safetensors.torch import load_file

import farflung
from compatibility.make_fixture import build, join
from farflung.ledger.ledger import Ledger
from farflung.ledger.verify import verify
from farflung.schema import keys
from farflung.schema.control import AdminAction, AdminRecord
from farflung.schema.messages import Announcement, Heartbeat, Lease
from farflung.schema.records import Claim, Commit, Genesis, Manifest, OptimizerSave, Save
from farflung.schema.settings import parse_settings
from farflung.schema.wire import FORMAT, pack, unpack, unpack_map
from support.cluster import assert_same, step_until

FIXTURES = [Path(__file__).with_name(f"format-{number}") for number in range(1, FORMAT + 1)]


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_stored_run_opens_whole_and_trains_on(fixture, cluster):
    shutil.copytree(fixture / "run", cluster.store)
    ledger = Ledger.open(cluster.store)
    report = verify(ledger)
    assert report.problems == [] and report.replayed == report.commits >= 10
    for name, checkpoint in (("newest", None), ("early", "early")):
        model = build()
        farflung.load(model, store=cluster.store, checkpoint=checkpoint)
        assert_same(model.state_dict(), load_file(fixture / f"{name}.safetensors"))

    cluster.start(**ledger.manifest.settings.model_dump())
    learner, version = join(cluster, "b"), cluster.version()
    assert learner.run.resumed and learner.optimizer.state and cluster.learner("b").weight == 0.5
    step_until([learner], lambda: cluster.version() >= version + 2, "more rounds")
    assert verify(cluster.ledger).problems == []


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        ("join", "model optimizer", "state store redis name region join_timeout_s leave_timeout_s restore group"),
        ("load", "model", "store checkpoint"),
        ("ProgressLR", "optimizer fn", ""),
    ],
)
def test_released_calls_still_bind(function, positional, keywords):
    signature = inspect.signature(getattr(farflung, function))
    assert list(signature.parameters)[: len(positional.split())] == positional.split()
    signature.bind(*positional.split())
    signature.bind(*positional.split(), **dict.fromkeys(keywords.split()))


RECORDS = {"run": Manifest, "commits/genesis": Genesis, "commits/0": Commit, "admin/": AdminRecord, "claims/": Claim}
SAVES = {".state": Save, ".optimizer": OptimizerSave}


def kept(old, new):
    """Whether everything in `old` is in `new`, under the same names."""
    if isinstance(old, dict):
        return all(key in new and kept(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(kept, old, new)) if isinstance(old, list) else old == new


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_records_are_written_with_the_tags_and_field_names_that_are_stored(fixture):
    seen = set()
    for path in filter(Path.is_file, (fixture / "run").rglob("*")):
        key = path.relative_to(fixture / "run").as_posix()
        kind = SAVES.get(path.suffix) or next((kind for start, kind in RECORDS.items() if key.startswith(start)), None)
        if kind:
            old, new = unpack_map(path.read_bytes()), unpack_map(pack(unpack(path.read_bytes(), kind)))
            assert (new["kind"], new["format"]) == (old["kind"], old["format"]), key
            assert kept(unpack_map(old["body"]), unpack_map(new["body"])), key
            seen.add(kind)
    assert seen == {*RECORDS.values(), *SAVES.values()}


def test_messages_keep_their_tags_so_that_processes_can_be_upgraded_one_at_a_time():
    tags = [kind.TAG for kind in (Heartbeat, Lease, *get_args(Announcement))]
    assert tags == ["Progress", "Lease", "Call", "Abandoned", "Committed", "Amended", "Pulse"]


def test_a_format_1_run_stays_open_to_old_processes_until_it_uses_a_newer_setting(tmp_path):
    shutil.copytree(FIXTURES[0] / "run", tmp_path / "run")
    ledger = Ledger.open(tmp_path / "run")

    def format_after(**settings):
        position = ledger.record_action(AdminAction(action="set", settings=settings), "test").position
        return unpack_map((tmp_path / "run" / keys.admin_record(position)).read_bytes())["format"]

    assert ledger.control().settings.outlier_ratio == 10
    assert (format_after(quorum=3), format_after(outlier_ratio=4), format_after(quorum=1)) == (1, 2, 2)
    again = parse_settings({"sync_every": 8, "fragments": 2, "snapshot_every": 3})
    assert Ledger.create(ledger.store, again).manifest == ledger.manifest
