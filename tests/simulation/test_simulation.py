import os
import subprocess
import sys

import pytest

from farflung.core.rounds import Round
from farflung.ledger import versions
from farflung.ledger.ledger import Ledger
from farflung.numerics import merge
from farflung_services.synchronizer import shard
from simulation.network import MemoryStore
from simulation.world import ViolationError, World
from support.cluster import TESTS

SEEDS_PER_TEST = 25


@pytest.mark.parametrize("first", range(0, 200, SEEDS_PER_TEST))
def test_every_promise_holds(first):
    faults = set()
    for seed in range(first, first + SEEDS_PER_TEST):
        world = World(seed)
        try:
            world.run()
        except Exception as error:
            raise AssertionError(f"replay it with: PYTHONPATH=tests python -m simulation {seed} 1") from error
        faults |= world.network.faults.keys()
    assert faults >= {"crash", "freeze", "store reply lost", "damage", "bus flushed", "message lost", "admin action"}


def test_a_seed_replays_to_the_byte_in_another_process():
    environment = os.environ | {"PYTHONPATH": str(TESTS), "PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-m", "simulation", "3", "1"], env=environment, text=True)
    assert f"stored {World(3).run()}" in output
    assert f"stored {World(4).run()}" not in output


def without_create_only(patch):
    def overwrite(self, key, data):
        if not key.startswith("commits/0"):
            return create(self, key, data)
        with self._call(risk=15):
            self._objects[key] = (self._network.clock.now, data)
        return True

    create = MemoryStore._create
    patch.setattr(MemoryStore, "_create", overwrite)


def without_reloading_after_a_lost_race(patch):
    write_once = Ledger.write_once
    patch.setattr(Ledger, "write_once", lambda self, key, record: write_once(self, key, record) or "commits/" in key)


def without_hashes(patch):
    patch.setattr(Ledger, "get", lambda self, stored, limit: self.store.get(stored.key, limit))
    patch.setattr(versions, "check_values", lambda values, commit: None)


def without_forgetting_merged_contributions(patch):
    def landed(self, commit, now):
        offers = self.offers.latest
        original(self, commit, now)
        self.offers.latest = offers

    original = Round.landed
    patch.setattr(Round, "landed", landed)


def without_the_finite_check(patch):
    def measure(payload, shape, *rest):
        norms = merge.measure(payload, shape, *rest)
        return shape.blocks.double() / 100 if norms is None else norms

    patch.setattr(shard, "measure", measure)


HARMS = {
    without_create_only: "holds another version",
    without_reloading_after_a_lost_race: "holds another version",
    without_hashes: "holds another version",
    without_forgetting_merged_contributions: "applied twice",
    without_the_finite_check: "weights are not finite",
}


@pytest.mark.parametrize("remove", HARMS)
def test_it_fails_without_a_safeguard(remove, monkeypatch):
    """These are the seeds that pass above. The harm is named, or a patch that merely crashed would count."""
    remove(monkeypatch)
    with pytest.raises(ViolationError, match=HARMS[remove]):
        for seed in range(200):
            World(seed).run()
