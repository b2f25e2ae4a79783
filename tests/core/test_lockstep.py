"""Lockstep rounds: nobody is called, and every member is waited for."""

from core.stage import Stage, names


def members(stage, *names):
    return [stage.join(name, slots=(1,)) for name in names]


def end_interval(stage, learner, slot):
    stage.send(learner, call=slot)
    learner.slots = (slot + 1,)


def test_a_round_waits_for_its_slowest_member_without_calls_or_grace():
    stage = Stage(mode="lockstep")
    a, b = members(stage, "a", "b")
    end_interval(stage, a, 1)
    stage.run(30)
    assert (stage.merges, stage.call_times(), stage.view().missing) == ([], [], ("b",))
    end_interval(stage, b, 1)
    merge = stage.next_merge(limit_s=0.1)
    assert (names(merge), merge.slot, merge.interval_steps) == (["a", "b"], 1, 20)


def test_a_joiner_is_waited_for_only_from_its_own_interval():
    stage = Stage(mode="lockstep")
    (a,) = members(stage, "a")
    joiner = stage.join("joiner", slots=(2,))
    end_interval(stage, a, 1)
    assert names(stage.next_merge(limit_s=0.1)) == ["a"]
    stage.run(1)
    end_interval(stage, a, 2)
    stage.run(1)
    end_interval(stage, joiner, 2)
    assert names(stage.next_merge(limit_s=0.1)) == ["a", "joiner"]


def test_a_lost_member_is_waited_for_until_its_timeout():
    stage = Stage(mode="lockstep", learner_timeout_s=5)
    a, b = members(stage, "a", "b")
    stage.tick()
    b.frozen = True
    end_interval(stage, a, 1)
    merge = stage.next_merge()
    assert names(merge) == ["a"] and 4.9 < merge.round_s < 5.1


def test_too_few_members_block_the_round():
    stage = Stage(mode="lockstep", quorum=2)
    end_interval(stage, *members(stage, "a"), 1)
    stage.run(5)
    assert stage.view().blocked and not stage.merges and not stage.abandoned


def test_an_interval_with_nothing_usable_releases_its_members():
    stage = Stage(mode="lockstep")
    (a,) = members(stage, "a")
    a.fault = "not finite"
    end_interval(stage, a, 1)
    stage.run(2.5)
    assert [message.call for message in stage.abandoned] == [1, 1, 1]
    a.fault = None
    end_interval(stage, a, 2)
    assert stage.next_merge(limit_s=0.1).slot == 2


def test_a_leavers_work_joins_the_others_interval():
    stage = Stage(mode="lockstep")
    a, b = members(stage, "a", "b")
    stage.leave(a)
    stage.run(1)
    assert not stage.merges
    end_interval(stage, b, 1)
    assert names(stage.next_merge(limit_s=0.1)) == ["a", "b"]


def test_the_last_leavers_work_is_merged_at_once():
    stage = Stage(mode="lockstep")
    stage.leave(*members(stage, "a"))
    merge = stage.next_merge(limit_s=0.1)
    assert (names(merge), merge.slot) == (["a"], 1)
