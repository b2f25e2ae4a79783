"""A learner that goes wrong harms nobody else, and gets back in."""

import pytest
import torch
from torch import nn

from farflung.ledger.verify import verify
from farflung.schema.errors import CorruptError, FarflungError
from support.cluster import Learner, assert_same, in_background, small_model, step_until, train_step
from support.waiting import wait_until


def trio(cluster, **settings):
    cluster.start(sync_every=4, fragments=2, quorum=2, grace=30, **settings)
    learners = [Learner(cluster, name) for name in ("a", "b", "bad")]
    step_until(learners, lambda: cluster.version() >= 3, "healthy rounds")
    return learners


def rejections(cluster):
    return [(entry.learner, entry.reason) for commit in cluster.commits() for entry in commit.rejected]


@pytest.mark.parametrize(("value", "reason"), [(torch.nan, "not finite"), (1e4, "too large")])
def test_a_diverged_learner_is_rejected_resets_and_contributes_again(cluster, value, reason):
    learners = trio(cluster)
    bad = learners[-1]

    def poisoned():
        if rejections(cluster):
            return True
        for parameter in bad.model.parameters():
            parameter.data.fill_(value)
        return False

    step_until(learners, poisoned, "a rejection")
    version = cluster.version()
    step_until(learners, lambda: cluster.version() > version + 1 and "bad" in cluster.just_merged(), "its return")
    assert all(learner == "bad" and reason in why for learner, why in rejections(cluster))
    assert max(tensor.abs().max() for tensor in cluster.published().values()) < 10
    assert all(
        state["step"] < bad.run.steps and state["exp_avg"].isfinite().all() for state in bad.optimizer.state.values()
    )


def test_one_that_keeps_failing_is_quarantined_until_it_is_resumed(cluster, monkeypatch):
    *healthy, bad = trio(cluster)
    monkeypatch.setattr(bad.run._participant._rank._exchange, "_join_shares", lambda *_, **__: b"garbage")
    stepping = in_background(step_until, [bad], lambda: bad.run.finished, "the end")
    step_until(healthy, lambda: cluster.state_of("bad") == "quarantined", "a quarantine")
    assert "malformed" in cluster.learner("bad").detail
    version = cluster.version()
    step_until(healthy, lambda: cluster.version() >= version + 2, "rounds without it")

    monkeypatch.undo()
    cluster.operator.resume("bad")
    step_until(healthy, lambda: "bad" in cluster.just_merged(), "its return")
    cluster.operator.stop()
    stepping.result(60)


@pytest.mark.parametrize("job", ["_encode", "_prepare", "_apply"])
def test_a_job_that_nothing_retries_ends_its_learner_and_does_not_stall_it(cluster, monkeypatch, job):
    *healthy, bad = learners = trio(cluster)

    def fail(*_):
        raise CorruptError("a bit has flipped")

    monkeypatch.setattr(bad.run._participant._rank._exchange, job, fail)
    with pytest.raises(FarflungError, match=r"a bit has flipped.*restart this learner"):
        step_until(learners, lambda: False, "the error")
    bad.run.abandon()
    restarted = Learner(cluster, "bad")
    version = cluster.version()
    learners = [*healthy, restarted]
    step_until(learners, lambda: cluster.version() > version + 1 and "bad" in cluster.just_merged(), "its return")


def test_a_rejected_contribution_fills_no_quorum(cluster):
    cluster.start(sync_every=4, fragments=1, quorum=2)
    good, bad = Learner(cluster, "good"), Learner(cluster, "bad")
    bad.model[0].weight.data.fill_(torch.inf)
    step_until([good, bad], lambda: cluster.version() >= 1, "a round after the reset")
    first = cluster.commits()[0]
    assert ([entry.learner for entry in first.merged], first.rejected[0].reason) == (["bad", "good"], "not finite")


def test_warm_up_and_different_data_are_not_rejected(cluster):
    cluster.start(sync_every=4, fragments=2, quorum=3)
    learners = [Learner(cluster, name) for name in "abc"]

    def warmed_up():
        for scale, learner in zip((1, 1, 3), learners, strict=True):
            learner.optimizer.param_groups[0]["lr"] = 1e-2 * scale * (learner.run.steps + 1) / 100
        return learners[0].run.steps > 100 and cluster.version() >= 5

    warmed_up()
    step_until(learners, warmed_up, "the warm-up")
    assert rejections(cluster) == []


def test_a_live_run_returns_to_a_checkpoint(cluster):
    cluster.start(sync_every=3, fragments=2, keep_local=0.5, keep_versions=1, snapshot_every=2)
    learners = [Learner(cluster, "a"), Learner(cluster, "b", small_model(1))]
    step_until(learners, lambda: cluster.version() >= 3, "rounds")
    cluster.operator.checkpoint("good")
    pinned, checkpoint = cluster.published("good"), cluster.ledger.control().checkpoints["good"]
    floors = lambda: min(cluster.ledger.control().floors.get(index, 0) for index in range(2))  # noqa: E731
    step_until(learners, lambda: floors() > max(checkpoint.versions), "clean-up to pass the checkpoint")
    tokens, before = learners[0].run.tokens, cluster.commits()

    cluster.operator.set({"quorum": 3})  # so that nothing merges on top while we look
    cluster.operator.rollback("good")
    wait_until(lambda: all(head.rollback == "good" for head in cluster.ledger.heads()), "the rollback")
    for learner in learners:
        wait_until(lambda: learner.run.step(tokens=0) or torch.equal(learner.model[0].weight, pinned["0.weight"]))  # noqa: B023
        assert_same(learner.model.state_dict(), pinned)
    assert learners[0].run.tokens < tokens
    assert all(commit in cluster.commits() for commit in before)

    version = cluster.version()
    cluster.operator.set({"quorum": 2})
    step_until(learners, lambda: cluster.version() >= version + 2, "rounds after it")


def warning(cluster, code):
    return next((alert.message for alert in cluster.status().warnings if alert.code == code), "")


def test_exploded_buffers_stay_out_of_the_model_and_are_shown(cluster):
    cluster.start(sync_every=4, fragments=1, quorum=3)
    learners = [Learner(cluster, name, nn.Sequential(*small_model(), nn.BatchNorm1d(4))) for name in ("a", "b", "bad")]

    def shown():
        learners[-1].model[3].running_var.fill_(1e30)
        return cluster.version() >= 3 and "bad" in warning(cluster, "guarded")

    step_until(learners, shown, "a warning")
    assert cluster.published()["3.running_var"].max() < 10
    assert "without its buffers" in cluster.learner("bad").guarded and rejections(cluster) == []
    assert verify(cluster.ledger).problems == []


def test_a_running_total_for_tokens_neither_takes_over_nor_goes_unremarked(cluster):
    cluster.start(sync_every=4, fragments=1, quorum=3)
    *sound, wrong = [Learner(cluster, name) for name in ("a", "b", "wrong")]

    def shown():
        train_step(wrong.model, wrong.optimizer, 0, wrong.run.steps)
        wrong.run.step(tokens=16 * (wrong.run.steps + 1))
        return "running total" in warning(cluster, "learner_problem") and warning(cluster, "guarded")

    assert "that it claimed" in step_until(sound, shown, "both warnings")
    entries = {entry.learner: entry for entry in cluster.ledger.head(0).merged}
    assert entries["wrong"].credited_tokens == 4 * 16 * entries["wrong"].steps


def test_a_learner_whose_work_cannot_be_read_stops_nobody(s3_relay, s3_cluster):
    cluster = s3_cluster.start(sync_every=4, fragments=2, grace=30)
    s3_relay.inject(403, "GET", ".hidden.")
    learners = [Learner(cluster, name) for name in ("a", "hidden")]
    message = step_until(learners, lambda: cluster.version() >= 3 and warning(cluster, "unreadable"), "rounds")
    assert "hidden" in message and "403" in message and cluster.state_of("hidden") == "active"
    cluster.operator.stop()
    step_until(learners, lambda: cluster.status().state == "finished", "the end")


def test_a_restart_does_not_count_the_past_as_overwritten(cluster):
    cluster.start(sync_every=4)
    first = Learner(cluster, "a")
    step_until([first], lambda: cluster.version() >= 5, "rounds")
    first.run.leave()
    assert Learner(cluster, "a").run.resumed
    again = wait_until(lambda: (one := cluster.learner("a")).incarnation == 2 and one.state == "active" and one)
    assert again.tokens > 0 == again.tokens_overwritten
