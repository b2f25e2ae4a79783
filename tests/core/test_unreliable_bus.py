"""The round logic under lost, repeated and reordered messages, while learners and synchronizers come and go."""

import random

import pytest

from core.stage import TOKENS_PER_STEP, Stage, names


def disturb(stage, rng):
    learner = rng.choice(list(stage.learners.values()))
    match rng.choice(["freeze", "fault", "pause", "weight", "restart", "early"]):
        case "freeze":
            learner.frozen = not learner.frozen
        case "fault":
            learner.fault = None if learner.fault else "damaged"
        case "pause":
            stage.admin(rng.choice(["pause", "resume"]), name=learner.name)
        case "weight":
            stage.admin("weight", name=learner.name, weight=rng.choice([0, 0.5, 1e300]))
        case "restart":
            stage.restart()
        case "early":
            stage.send(learner, rng.randrange(len(stage.heads)))


@pytest.mark.parametrize("seed", range(25))
def test_every_merge_is_sound_and_the_run_recovers_and_ends(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 4)
    fragments, quorum = rng.randint(1, 3), rng.randint(1, count)
    stage = Stage(fragments, merge_s=rng.uniform(0, 0.3), quorum=quorum, sync_every=10, learner_timeout_s=3)
    for number in range(count):
        stage.join(f"l{number}", step_s=rng.uniform(0.05, 0.2), upload_s=rng.uniform(0, 0.3))
    stage.delays = lambda: [rng.expovariate(5) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    for _ in range(12):
        stage.run(rng.uniform(0.1, 4))
        disturb(stage, rng)

    stage.delays = lambda: [0.0]
    for learner in stage.learners.values():
        learner.frozen, learner.fault = False, None
    stage.run(3)
    for name in stage.learners:
        stage.admin("resume", name=name)
        stage.admin("weight", name=name, weight=1)
    stage.run(8)
    before = len(stage.merges)
    stage.run(4)
    recovered = stage.merges[before:]
    assert {merge.fragment for merge in recovered} == set(range(fragments))
    assert all(len(merge.merged) == count for merge in recovered)

    stage.admin("stop")
    for learner in stage.learners.values():
        learner.upload_s = 0
        stage.leave(learner)
    stage.run_until(lambda: stage.control.finished(fragments), limit_s=4)
    assert stage.control.tokens == TOKENS_PER_STEP * sum(learner.steps for learner in stage.learners.values())

    keys = [entry.stored.key for merge in stage.merges for entry in merge.merged]
    assert len(keys) == len(set(keys))
    for merge in stage.merges:
        assert names(merge) == sorted(set(names(merge)))
        assert len(merge.merged) >= (1 if merge.final else quorum)
        assert sum(entry.share for entry in merge.merged) == pytest.approx(1)
        assert not {entry.stored.key for entry in merge.merged} & {entry.key for entry in merge.rejected}
        for entry in merge.merged:
            assert f"{merge.fragment:04d}/{merge.base + 1:012d}." in entry.stored.key
            assert entry.weight > 0 and not merge.control.holds(entry.learner)
