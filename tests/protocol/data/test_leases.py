"""The data chain's decisions, with learners that collide, die and leave in any order."""

import random
from collections import Counter

import pytest

from farflung.protocol.data.absence import Absence, Absent
from farflung.protocol.data.chain import flaw
from farflung.protocol.data.holder import Holder
from farflung.protocol.data.order import example_at
from farflung.schema.control import ControlState
from farflung.schema.data import DataLease, DataPlan, DataState
from farflung.schema.messages import Heartbeat
from farflung.schema.settings import Settings


@pytest.mark.parametrize("length", [1, 2, 3, 100, 257])
def test_each_epoch_is_a_permutation_of_its_own(length):
    plan = DataPlan(length=length, total=None)
    first, second = ([example_at(plan, epoch * length + n) for n in range(length)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(length))
    assert length < 100 or sorted(first) != first != second


def play(seed, faults):
    """Returns how often each position was trained, those whose work survived, and the last state."""
    dice, plan = random.Random(seed), DataPlan(length=101, total=303)
    state, seen, kept, lives = DataState(plan=plan), Counter(), set(), Counter()
    holders, work, undecided = {}, {}, {}
    for now in range(100_000):
        name = dice.choice("aaabbc")
        if name not in holders:
            lives[name] += 1
            holders[name], work[name] = Holder(name, lives[name], plan, 4, now), []
        holder, roll = holders[name], dice.random()
        if roll < 0.4 and (ticket := holder.draw(1)):
            holder.deliver(ticket[0])
            holder.step(now)
            seen.update(ticket[1])
            work[name] += ticket[1]
        elif 0.4 <= roll < 0.5:
            holder.merged(now)
            kept.update(work[name])
        elif 0.5 <= roll < 0.51 and faults:
            del holders[name]
            undecided.pop(name, None)
        elif proposal := undecided.pop(name, None):
            if proposal.state.number == state.number + 1:
                state = proposal.state
                holder.landed(proposal, now)
                assert flaw(state) is None
        else:
            holder.see(state)
            wrongly = {dice.choice("abc")} if faults and dice.random() < 0.02 else set()
            undecided[name] = holder.propose(Absent(frozenset(set("abc") - set(holders) | wrongly)), False, now)
        if state.progress.used_up:
            unmerged = {n for lease in state.leases.values() for span in lease.unmerged for n in range(*span)}
            return seen, kept | unmerged, state
    raise AssertionError("the data was never used up")


@pytest.mark.parametrize("seed", range(10))
def test_without_faults_every_position_is_trained_once(seed):
    seen, _, state = play(seed, faults=False)
    assert (seen, state.repeats) == (Counter(range(303)), 0)


@pytest.mark.parametrize("seed", range(30))
def test_with_kills_and_false_alarms_none_is_missed_and_the_repeats_are_counted(seed):
    seen, survived, state = play(seed, faults=True)
    assert set(seen) == survived == set(range(303))
    assert seen.total() - 303 <= state.repeats


def test_a_billion_examples_make_a_small_record():
    plan = DataPlan(length=10**9, total=2 * 10**9)
    holder = Holder("a", 1, plan, 512, 0)
    for step in range(1, 50):
        if proposal := holder.propose(Absent(), False, step):
            holder.landed(proposal, step)
        ticket, places = holder.draw(1)
        holder.deliver(ticket)
        holder.step(step)
    assert len({example_at(plan, place) for place in places}) == 512
    assert len(holder.state.model_dump_json()) < 400


def test_a_lease_is_taken_only_after_an_absence_that_we_watched_ourselves():
    lease, control = DataLease(incarnation=1, written=1), ControlState(settings=Settings(), paused=("c",))
    state = DataState(plan=DataPlan(length=9, total=9), leases=dict.fromkeys("abc", lease))
    ages = {"a": 0, "b": 99, "c": 0}
    board = [(age, Heartbeat(learner=name, incarnation=1, serial=1, state="active")) for name, age in ages.items()]
    absence = Absence()
    for now, heard in ((0, board), (4, None), (6, board), (10, board)):
        assert absence.judge(state, heard, control, now) == Absent()
    assert absence.judge(state, board, control, 11) == ({"b"}, {"c"})
