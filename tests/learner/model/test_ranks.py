"""Learners of several ranks, on Gloo."""

import time

import pytest
import torch

from learner.model.ranks import GROUP_TIMEOUT_S, TOKENS, build
from support.cluster import assert_same, in_background
from support.servers import rank_variables


class Group:
    def __init__(self, cluster, name, size, *arguments):
        self.cluster, self.name = cluster, name
        self.ranks = [cluster.spawn(name, "-m", "learner.model.ranks", *arguments, **v) for v in rank_variables(size)]

    def finish(self):
        """What rank 0 saw, which every rank must have seen on the same steps."""
        self.cluster.finish(*self.ranks)
        first, *others = [torch.load(self.cluster.folder / f"{self.name}-{r}.pt") for r in range(len(self.ranks))]
        for other in others:
            for key in ("tokens", "rates", "reason", "error", "resumed"):
                assert other.get(key) == first.get(key), key
            assert_same(other.get("weights", {}), first.get("weights", {}))
        return first


def test_plain_ddp_and_fsdp2_share_a_run(cluster):
    cluster.start(sync_every=6, fragments=3, start_learners=3, total_tokens=10**9)
    fsdp, ddp = Group(cluster, "fsdp", 3, "fsdp"), Group(cluster, "ddp", 2, "ddp")
    cluster.wait(cluster.ledger.genesis, "a group to supply the weights", timeout_s=300)
    model = build(0)

    def plain():
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
        with cluster.join(model, optimizer, "plain") as run:
            while not run.finished:
                time.sleep(0.05)  # the accelerator
                model(torch.randn(TOKENS, 8)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                run.step(tokens=TOKENS)
        return run.steps

    steps = in_background(plain)
    everyone = {"plain", "ddp", "fsdp"}
    cluster.wait(lambda: cluster.version() >= 4 and cluster.just_merged() == everyone, "shared rounds", timeout_s=300)
    cluster.operator.stop()
    seen = {"fsdp": fsdp.finish(), "ddp": ddp.finish()}

    ranks = {"plain": 1, "ddp": 2, "fsdp": 3}
    merged = [entry for commit in cluster.commits() for entry in commit.merged]
    assert all(entry.tokens == entry.steps * TOKENS * ranks[entry.learner] for entry in merged)
    trained = steps.result(60) + sum(len(group["tokens"]) * ranks[name] for name, group in seen.items())
    assert cluster.status().tokens == round(sum(entry.tokens for entry in merged) / 3) <= trained * TOKENS
    for weights in (model.state_dict(), seen["ddp"]["weights"], seen["fsdp"]["weights"]):
        assert_same(weights, cluster.published())
    assert not any(commit.rejected for commit in cluster.commits())

    resharded = Group(cluster, "fsdp", 2, "fsdp", "look").finish()
    assert resharded["resumed"]
    assert_same(dict(enumerate(resharded["first"])), dict(enumerate(seen["fsdp"]["last"])))


def test_a_signal_to_one_rank_ends_all_and_what_they_trained_is_merged(cluster):
    cluster.start(sync_every=1000, merge="mean", outer_lr=1, outer_momentum=0, upload_codec="fp32")
    seen = Group(cluster, "a", 2, "fsdp", "sigterm").finish()
    assert (seen["reason"], len(seen["tokens"])) == ("preempted", 15)
    assert [commit.merged[0].tokens for commit in cluster.commits()] == [15 * 2 * TOKENS]


def test_a_long_pause_kills_nothing_and_the_leaders_error_reaches_all(cluster):
    cluster.start(sync_every=6)
    group = Group(cluster, "a", 2, "ddp", "short timeout")
    cluster.wait(lambda: cluster.version() >= 1, "a round", timeout_s=300)
    cluster.operator.pause("a")

    cluster.wait(lambda: cluster.channel.learners()[0][1].state == "paused", "the pause")
    until = time.monotonic() + GROUP_TIMEOUT_S + 1
    cluster.wait(lambda: time.monotonic() > until, "the pause to outlast the group's timeout")
    version = cluster.version()
    cluster.operator.resume("a")
    cluster.wait(lambda: cluster.version() > version + 1, "rounds after the pause")
    cluster.ledger.claim("a")
    assert group.finish()["error"][0] == "ReplacedError"


def test_a_write_to_one_ranks_frozen_shard_stops_all_on_the_same_step(cluster):
    seen = Group(cluster.init(sync_every=6), "a", 2, "fsdp", "write").finish()
    assert seen["error"][0] == "ModelMismatchError" and "'0.bias' is frozen, and was written to" in seen["error"][1]
    assert 8 <= len(seen["tokens"]) < 8 + 6


def test_ranks_with_different_models_are_all_refused(cluster):
    assert "ranks hold different models" in Group(cluster.init(), "a", 2, "ddp", "other model").finish()["error"][1]


@pytest.mark.parametrize("dying", [0, 2])
def test_when_a_rank_dies_during_a_pause_the_others_stop(cluster, dying):
    group = Group(cluster.start(sync_every=6), "a", 3, "fsdp")
    cluster.wait(lambda: cluster.version() >= 1, "a round", timeout_s=300)
    cluster.operator.pause("a")
    cluster.wait(lambda: cluster.channel.learners()[0][1].state == "paused", "the pause")
    group.ranks.pop(dying).kill()
    cluster.finish(*group.ranks)
    for rank in {0, 1, 2} - {dying}:
        assert f"rank {dying} of this learner has stopped" in torch.load(cluster.folder / f"a-{rank}.pt")["error"][1]


def test_a_share_that_one_rank_has_spoiled_is_noticed_and_read_again(cluster):
    seen = Group(cluster.start(sync_every=4, total_tokens=40 * 2 * TOKENS), "a", 2, "fsdp", "spoil").finish()
    assert_same(seen["weights"], cluster.published())


@pytest.mark.parametrize("event", ["", "no credentials"])
def test_every_rank_that_can_reach_the_store_carries_fragments(s3_cluster, event):
    s3_cluster.start(sync_every=4, fragments=2, total_tokens=12 * 2 * TOKENS)
    assert_same(Group(s3_cluster, "a", 2, "ddp", event).finish()["weights"], s3_cluster.published())
    uploaded = [torch.load(s3_cluster.folder / f"a-{rank}.pt")["uploaded"] for rank in range(2)]
    assert uploaded == ([{"0000", "0001"}, set()] if event else [{"0000"}, {"0001"}])
