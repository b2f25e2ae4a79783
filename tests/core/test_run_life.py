"""Starting, leaving, ending and rolling back. H is 20 and a step takes 0.1 s."""

import pytest

from core.stage import Stage, names
from farflung.core import events as e
from farflung.core.control import Checkpoint
from farflung.core.rounds import LAST_ROUND_S


def test_the_run_starts_once_enough_learners_hold_the_weights():
    stage = Stage(start_learners=2)
    stage.control = stage.control.model_copy(update={"started": False})
    stage.restart()
    stage.join("a", state="ready")
    b = stage.join("b", state="joining")
    stage.run(1)
    assert not stage.control.started
    b.state = "ready"
    stage.tick()
    assert stage.control.started


def test_a_leavers_work_waits_for_the_next_round_while_others_can_call_it():
    stage = Stage()
    a, _ = stage.join("a"), stage.join("b")
    stage.run(0.5)
    stage.leave(a)
    assert [(entry.learner, entry.steps) for entry in stage.next_merge().merged] == [("a", 5), ("b", 21)]


@pytest.mark.parametrize("others", [[], ["b"]])
def test_a_leavers_work_is_called_at_once_when_too_few_remain(others):
    stage = Stage(quorum=1 + len(others))
    a, *_ = (stage.join(name) for name in ["a", *others])
    stage.run(0.5)
    stage.leave(a)
    assert names(stage.next_merge(limit_s=0.3)) == ["a", *others]


def test_the_last_leavers_work_is_merged_even_after_a_call_came_to_nothing():
    stage = Stage()
    a = stage.join("a", upload_s=0.5)
    stage.run_until(stage.call_times)
    stage.leave(a)
    stage.run_until(lambda: stage.abandoned)
    assert names(stage.next_merge(limit_s=1)) == ["a"]


def test_a_leavers_work_does_not_hurry_a_rejected_learner_into_quarantine():
    stage = Stage(quorum=2)
    a, _ = stage.join("a"), stage.join("b", fault="damaged")
    stage.run(0.5)
    stage.leave(a)
    stage.run(1.5)
    assert (len(stage.call_times()), stage.control.quarantined) == (1, {})


def test_the_budget_ends_the_run_with_one_last_round_of_each_fragment():
    stage = Stage(fragments=2, quorum=2, total_tokens=7000)
    a, b = stage.join("a"), stage.join("b")
    stage.run_until(lambda: stage.control.end)
    assert (stage.control.end.reason, a.steps, b.steps) == ("budget", 35, 35)
    stage.leave(a)
    stage.run(0.1)
    assert stage.view().reason == "fragment 0 waits for the last work of 1 more learner"
    stage.leave(b)
    stage.run(1)
    last = [(merge.fragment, names(merge)) for merge in stage.merges if merge.final]
    assert last == [(0, ["a", "b"]), (1, ["a", "b"])]
    assert stage.control.finished(2) and stage.view().phase == "finished"
    assert stage.control.tokens == 100 * (a.steps + b.steps)


def test_the_last_round_waives_the_quorum_and_has_a_deadline():
    stage = Stage(quorum=2)
    a, _ = stage.join("a"), stage.join("never-stops")
    stage.run(1)
    stage.admin("stop")
    stage.leave(a)
    merge = stage.next_merge()
    assert (names(merge), merge.absent) == (["a"], ("never-stops",))
    assert merge.round_s == pytest.approx(LAST_ROUND_S, abs=1)


def test_a_run_with_no_work_out_finishes_without_a_commit():
    stage = Stage(fragments=3)
    stage.admin("stop")
    stage.tick()
    assert stage.control.finished(3) and not stage.merges


def test_a_successor_seals_a_fragment_whose_last_round_was_committed():
    stage = Stage()
    a = stage.join("a")
    stage.run(1)
    stage.admin("stop")
    stage.leave(a)
    stage.next_merge()
    stage.restart()
    stage.run(1)
    assert stage.control.finished(1) and len(stage.merges) == 1


def test_raising_the_budget_reopens_a_finished_run():
    stage = Stage(total_tokens=1000)
    a = stage.join("a")
    stage.run_until(lambda: stage.control.end)
    stage.leave(a)
    stage.run_until(lambda: stage.control.finished(1))
    stage.admin("set", settings={"total_tokens": 10**6})
    stage.join("b")
    merge = stage.next_merge(limit_s=3)
    assert (names(merge), merge.final) == (["b"], 0)


def test_a_rollback_needs_no_quorum_and_resets_the_count_and_the_work_in_flight():
    stage = Stage(fragments=2, quorum=2)
    stage.join("a"), stage.join("b", upload_s=0.5)
    stage.run(4.3)
    checkpoint = Checkpoint(name="good", versions=(0, 0), snapshots=(0, 0), tokens=500)
    stage.admin("checkpoint", name="good", checkpoint=checkpoint)
    stage.admin("rollback", name="good")
    stage.tick()
    rollbacks = stage.actions(e.RollBack)
    assert [(r.fragment, r.base, r.checkpoint) for r in rollbacks] == [(0, 1, checkpoint), (1, 1, checkpoint)]
    assert {(r.tally.epoch, r.tally.total) for r in rollbacks} == {(2, 500)}
    merge = stage.next_merge()
    assert (merge.base, names(merge), len(stage.actions(e.RollBack))) == (2, ["a", "b"], 2)
