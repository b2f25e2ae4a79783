"""A new outer optimizer is one file and one line, tried on a copy of the package."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import farflung
from support.tools import output

# Each moves a weight by exactly the learning rate or not at all, so the result tells it from Nesterov.
FILE = """
from farflung.numerics.outer_optimizers.interface import OuterOptimizer

class SignSGD(OuterOptimizer):
    def step(self, pseudo_gradient, state, rates, scratch):
        return pseudo_gradient.sign_().mul_(rates.outer_lr)

class SmoothedTwice(OuterOptimizer):
    def step(self, pseudo_gradient, state, rates, scratch):
        once, twice = state
        twice.mul_(0.5).add_(once.mul_(0.5).add_(pseudo_gradient))
        return twice.sign().mul_(rates.outer_lr)
"""
LINES = """\
    "sign": OuterOptimizerChoice("signs", "SignSGD", state_vectors=0),
    "smoothed": OuterOptimizerChoice("signs", "SmoothedTwice", state_vectors=2),
"""
SCRIPT = """
import json, sys
from farflung.schema.errors import UsageError
from farflung.schema.settings import Settings, parse_settings
from farflung_services.preflight.job import Job
from farflung_services.preflight.plan import make_plan

def memory(name):
    return make_plan(Job(10**8, 1, 2, 100), parse_settings({"outer_optimizer": name})).synchronizer_memory_bytes

found = {name: {"extra bytes": (memory(name) - memory("nesterov")) / 10**8} for name in ("sign", "smoothed")}
found["needed torch"] = "torch" in sys.modules
try:
    Settings().changed({"outer_optimizer": "sign"})
except UsageError as error:
    found["live change"] = str(error)

from farflung.ledger import soundness, versions
from farflung.ledger.ledger import Ledger
from farflung.ledger.verify import verify
from ledger.history import SHAPE, History

for name in ("sign", "smoothed"):
    history = History(name, outer_optimizer=name, download_codec="fp32", outer_lr=0.25)
    history.grow(5)  # a snapshot at version 3, and two rounds to replay
    ledger = Ledger.open(name)
    report, head = verify(ledger), ledger.head(0)
    state = versions.outer_at(ledger, head, SHAPE)
    found[name] |= {
        "steps": sorted({*(history.weights[5] - history.weights[4]).abs().flatten().tolist()} - {0}),
        "vectors in use": [bool(vector.any()) for vector in state.optimizer_state],
        "snapshot": soundness.sound_snapshot(ledger, head),
        "same bits": (state.values.hash(), state.outer_hash()) == (head.hash, head.outer_hash),
        "verified": [report.replayed, report.problems],
    }
    for vector in state.optimizer_state:
        before = state.outer_hash()
        vector[0] += 1
        assert state.outer_hash() != before, "every vector is hashed"
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("copy")
    copy = shutil.copytree(Path(farflung.__file__).parent, root / "farflung")
    (copy / "numerics/outer_optimizers/signs.py").write_text(FILE)
    choices, opening = copy / "schema/choices.py", "OUTER_OPTIMIZER_CHOICES = {\n"
    choices.write_text(choices.read_text().replace(opening, opening + LINES))
    (root / "ledger").symlink_to(Path(__file__).parents[1] / "ledger")
    return json.loads(output(sys.executable, "-c", SCRIPT, cwd=root))


@pytest.mark.parametrize(("name", "vectors"), [("sign", 0), ("smoothed", 2)])
def test_one_file_and_one_line_reach_the_plan_the_step_the_snapshots_and_the_replay(found, name, vectors):
    assert found[name] == {
        "extra bytes": 2 * (vectors - 1),
        "steps": [0.25],
        "vectors in use": [True] * vectors,
        "snapshot": 3,
        "same bits": True,
        "verified": [5, []],
    }


def test_the_setting_is_checked_without_torch_and_is_not_live(found):
    assert not found["needed torch"]
    assert found["live change"].startswith("outer_optimizer cannot change")
