"""Lockstep rounds: nobody is called, and every member is waited for. H is 20, and a step takes 0.1 s."""

from protocol.coordinator.stage import names


def test_a_round_waits_for_its_slowest_member_without_calls_or_grace(make_stage):
    stage = make_stage(mode="lockstep")
    a, _ = stage.join("a"), stage.join("b", step_s=1.6)
    stage.run(31.95)
    assert (stage.merges, stage.call_times(), stage.view().missing, a.steps) == ([], [], ("b",), 20)
    merge = stage.next_merge(limit_s=0.1)
    assert (names(merge), merge.slot, merge.interval_steps) == (["a", "b"], 1, 20)


def test_a_lost_member_is_waited_for_until_its_timeout(make_stage):
    stage = make_stage(mode="lockstep", learner_timeout_s=5, beat_s=0.02)
    _, b = stage.join("a"), stage.join("b", step_s=0.2)
    stage.run(2)
    b.process.freeze()
    merge = stage.next_merge()
    assert names(merge) == ["a"] and 4.9 < merge.round_s < 5.1


def test_too_few_members_block_the_round(make_stage):
    stage = make_stage(mode="lockstep", quorum=2)
    stage.join("a")
    stage.run(7)
    assert stage.view().blocked and stage.view().answered == ("a",) and not stage.merges and not stage.abandoned


def test_an_interval_with_nothing_usable_releases_its_members(make_stage):
    stage = make_stage(mode="lockstep")
    a = stage.join("a", step_s=0.2, fault="not finite")
    stage.run_until(lambda: stage.abandoned)
    a.fault = None
    stage.run(2.5)
    assert [message.call for message in stage.abandoned] == [1, 1, 1] and a.steps > 30
    assert stage.next_merge(limit_s=6).slot == 2


def test_a_leavers_work_joins_the_others_interval(make_stage):
    stage = make_stage(mode="lockstep")
    a, _ = stage.join("a"), stage.join("b")
    stage.run(0.55)
    a.leave()
    stage.run(1.4)
    assert not stage.merges
    assert names(stage.next_merge(limit_s=0.1)) == ["a", "b"]


def test_the_last_leavers_work_is_merged_at_once(make_stage):
    stage = make_stage(mode="lockstep")
    a = stage.join("a")
    stage.run(0.55)
    a.leave()
    merge = stage.next_merge(limit_s=0.1)
    assert (names(merge), merge.slot) == (["a"], 1)
