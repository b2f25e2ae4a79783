"""What a release has promised to every later one."""

import inspect
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import farflung
from compatibility.make_fixture import build, join
from farflung.core.wire import FORMAT
from farflung.ledger.ledger import Ledger
from farflung.ledger.verify import verify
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
