import os
import subprocess
import sys
from dataclasses import replace

import pytest

from farflung.ledger import fence, versions
from farflung.ledger.fence import Fence
from farflung.ledger.ledger import Ledger
from farflung.numerics import merge
from farflung.protocol.coordinator.account import Account
from farflung.protocol.coordinator.candidates import Candidates
from farflung.protocol.coordinator.events import Repair
from farflung.protocol.coordinator.membership import Membership
from farflung.protocol.coordinator.rounds import Round
from farflung.protocol.coordinator.snapshots import ExtraSnapshots
from farflung.protocol.learner.examples import Examples
from farflung.protocol.learner.leases import Leases
from farflung.protocol.learner.lifecycle import Lifecycle
from farflung.schema.spans import union
from farflung_services.simulator.harness.store import MemoryStore
from farflung_services.synchronizer import fragment
from farflung_services.synchronizer.driver import Driver
from simulation import lasting, losses
from simulation.cast import ViolationError
from simulation.simulation import TROUBLES, Simulation
from support.cluster import PYTHONPATH


def test_every_promise_holds():
    faults = set()
    for seed in range(len(TROUBLES)):
        simulation = Simulation(seed)
        try:
            simulation.run()
        except Exception as error:
            raise AssertionError(f"replay it with: PYTHONPATH=tests python -m simulation {seed} 1") from error
        faults |= simulation.faults.counts.keys()
    assert faults >= {"crash", "freeze", "store reply lost", "damage", "bus flushed", "message lost", "admin action"}
    assert faults >= {trouble.__name__ for trouble in TROUBLES}


def test_a_seed_replays_to_the_byte_in_another_process():
    environment = os.environ | {"PYTHONPATH": PYTHONPATH, "PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-m", "simulation", "3", "1"], env=environment, text=True)
    assert f"stored {Simulation(3).run()}" in output
    assert f"stored {Simulation(4).run()}" not in output


def without_create_only(patch):
    def overwrite(self, key, data):
        if not key.startswith("commits/0"):
            return create(self, key, data)
        return self._call("create", key, self._write, data)

    create = MemoryStore._create
    patch.setattr(MemoryStore, "_create", overwrite)


def without_reloading_after_a_lost_race(patch):
    write_once = Ledger.write_once
    patch.setattr(Ledger, "write_once", lambda self, key, record: write_once(self, key, record) or "commits/" in key)


def without_hashes(patch):
    patch.setattr(Ledger, "get", lambda self, stored, limit: self.store.get(stored.key, limit))
    patch.setattr(versions, "check_values", lambda values, commit: None)


def without_forgetting_merged_contributions(patch):
    def committed(self, commit, now):
        candidates = self.candidates.latest
        original(self, commit, now)
        self.candidates.latest = candidates

    original = Round.committed
    patch.setattr(Round, "committed", committed)


def without_the_finite_check(patch):
    def measure(payload, shape, *rest):
        norms = merge.measure(payload, shape, *rest)
        return shape.blocks.double() / 100 if norms is None else norms

    patch.setattr(fragment, "measure", measure)


def without_the_fence(patch):
    check = Fence.check
    patch.setattr(Fence, "check", lambda self, within_s=0.0: self.namespace or check(self))


def without_a_place_on_the_bus_for_each_copy(patch):
    patch.setattr(fence, "_namespace", lambda manifest, stamp: manifest.run)


def without_giving_up_on_unreadable_work(patch):
    checked = Candidates.checked
    patch.setattr(Candidates, "checked", lambda self, event, now: checked(self, replace(event, unreadable=None), now))
    patch.setattr(Candidates, "give_up_on_slow_fetches", lambda *_: None)


def without_handing_over(patch):
    lease = Driver.lease
    patch.setattr(Driver, "lease", lambda self, room: lease(self, room).model_copy(update={"capacity": room}))


def without_repairs(patch):
    decide = ExtraSnapshots.decide
    patch.setattr(ExtraSnapshots, "decide", lambda *args: (one for one in decide(*args) if not isinstance(one, Repair)))


def without_spares(patch):
    patch.setattr(Ledger, "keep_spare", lambda self, key, record: None)


def counting_all_that_was_trained_as_done(patch):
    add = Examples.add

    def remembering(self, step, spans):
        self.ever = union(getattr(self, "ever", ()), spans)
        add(self, step, spans)

    patch.setattr(Examples, "add", remembering)
    patch.setattr(Examples, "between", lambda self, after, up_to: getattr(self, "ever", ()))


def leaving_when_the_data_runs_out(patch):
    reason = Lifecycle._reason_to_stop
    patch.setattr(Lifecycle, "_reason_to_stop", lambda self: reason(self) or ("data" if self._out_of_data else None))


def without_taking_leases_back(patch):
    patch.setattr(Leases, "hear", lambda *_: None)


def spending_the_budget_on_heartbeats(patch):
    hear, done, heard = Membership.hear, Account.done, {}

    def counting(self, beat, at):
        heard[beat.learner, beat.incarnation] = beat.tokens - beat.totals.restored_tokens
        hear(self, beat, at)

    def claimed(self, generation):
        work = done(self, generation)
        return work and work.model_copy(update={"tokens": sum(heard.values())})

    start = Simulation.run
    patch.setattr(Simulation, "run", lambda self: heard.clear() or start(self))
    patch.setattr(Membership, "hear", counting)
    patch.setattr(Account, "done", claimed)


LASTING_HARMS = {
    counting_all_that_was_trained_as_done: (losses.a_learner_is_weightless_rejected_and_paused, "never reached"),
    leaving_when_the_data_runs_out: (losses.redis_goes_away, "exited as finished"),
    without_taking_leases_back: (losses.a_learner_hangs_to_the_end, "did not finish"),
    spending_the_budget_on_heartbeats: (
        losses.a_learner_crashes_after_each_join,
        "commits hold only",
    ),
    without_spares: (lasting.one_object_is_damaged_at_rest, "admin/.* is damaged"),
    without_the_fence: (lasting.the_store_is_emptied_and_made_again, "deleted run|outlived"),
    without_a_place_on_the_bus_for_each_copy: (lasting.a_copy_starts_on_the_same_bus, "stopped committing|copy"),
    without_giving_up_on_unreadable_work: (lasting.one_learners_keys_are_unreadable, "has no unreadable"),
    without_handing_over: (lasting.synchronizer_cannot_write, "stopped committing"),
    without_repairs: (lasting.one_object_is_damaged_at_rest, "snapshots.* is damaged"),
}


@pytest.mark.parametrize("remove", LASTING_HARMS)
def test_a_trouble_does_harm_without_its_safeguard(remove, monkeypatch):
    remove(monkeypatch)
    fault, harm = LASTING_HARMS[remove]
    with pytest.raises(ViolationError, match=harm):
        for seed in range(TROUBLES.index(fault), 400, len(TROUBLES)):
            Simulation(seed).run()


HARMS = {
    without_create_only: ("holds another version", 6),
    without_reloading_after_a_lost_race: ("holds another version", 5),
    without_hashes: ("outer is damaged", 29),
    without_forgetting_merged_contributions: ("applied twice", 0),
    without_the_finite_check: ("weights are not finite", 6),
}
"""The harm, and the seed at which the search for it starts. If a test gets slow, start from the seed that it prints."""


@pytest.mark.parametrize("remove", HARMS)
def test_it_fails_without_a_safeguard(remove):
    """The harm is named, or a patch that merely crashed would count."""
    harm, first = HARMS[remove]
    with pytest.MonkeyPatch.context() as patch:
        remove(patch)
        seed = next((seed for seed in range(first, first + 200) if harm in violation(seed)), None)
    print("seed", seed)
    assert seed is not None and not violation(seed)


def violation(seed):
    try:
        Simulation(seed).run()
    except ViolationError as error:
        return str(error)
    return ""
