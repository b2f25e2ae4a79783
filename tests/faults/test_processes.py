"""Real processes on MinIO and Redis, killed, frozen and flushed."""

import json
import signal

import psutil
import pytest
import torch

from farflung.ledger.verify import verify
from support.cluster import assert_same

SCRIPT = ("-m", "support.script")


def advance(cluster, learners, versions=2):
    target = max((head.version for head in cluster.ledger.heads()), default=0) + versions
    cluster.wait(
        lambda: cluster.version() >= target and cluster.just_merged() >= set(learners), f"rounds of {learners}"
    )


def owners(cluster):
    return {fragment.synchronizer for fragment in cluster.status().fragments if fragment.phase != "loading"}


def kill(child):
    child.kill()
    assert child.wait() == -signal.SIGKILL


def freeze(cluster, child):
    child.send_signal(signal.SIGSTOP)
    cluster.wait(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED, "it to freeze")


def test_any_part_can_be_lost(s3_url, own_redis_server, make_cluster):
    cluster = make_cluster(s3_url, own_redis_server.url)
    cluster.init(sync_every=10, fragments=4, snapshot_every=4, keep_versions=1000, learner_timeout_s=3)
    syncs = {name: cluster.spawn_sync(name) for name in ("s1", "s2")}
    learners = {name: cluster.spawn(name, *SCRIPT) for name in "ab"}
    advance(cluster, "ab")
    cluster.wait(lambda: [len(s.fragments) for s in cluster.status().synchronizers] == [2, 2], "an even share")

    freeze(cluster, syncs["s1"])
    cluster.wait(lambda: owners(cluster) == {"s2"}, "a takeover")
    advance(cluster, "ab")
    syncs["s1"].send_signal(signal.SIGCONT)  # with stale state, and perhaps in the middle of a commit
    cluster.wait(lambda: owners(cluster) == {"s1", "s2"}, "the sleeper to get its share back")
    advance(cluster, "ab")

    kill(syncs.pop("s2"))
    advance(cluster, "ab")
    assert owners(cluster) == {"s1"}

    cluster.operator.weight("b", 0.5)
    with own_redis_server.client() as client:
        assert client.dbsize() and client.flushall()
    advance(cluster, "ab")
    own_redis_server.kill()
    cluster.wait(lambda: "cannot reach Redis" in cluster.log("a"), "a learner to notice")
    own_redis_server.start()
    advance(cluster, "ab")

    freeze(cluster, learners["b"])
    cluster.wait(lambda: cluster.state_of("b") == "lost", "it to count as lost")
    advance(cluster, "a")
    learners["b"].send_signal(signal.SIGCONT)
    advance(cluster, "ab")

    before = json.loads((cluster.folder / "a.json").read_text())
    kill(learners["a"])
    advance(cluster, "b")
    learners["a"] = cluster.spawn("a", *SCRIPT)
    cluster.wait(lambda: cluster.learner("a").incarnation == 2, "the restart")
    advance(cluster, "ab")
    after = json.loads((cluster.folder / "a.json").read_text())
    assert (before["resumed"], after["resumed"], after["data_seed"]) == (False, True, before["data_seed"])
    assert after["batches"] == after["steps"] > 10
    assert after["lr"] == pytest.approx(1e-2 * 0.9999 ** after["steps"])
    assert len(after["adam_steps"]) == 4 and min(after["adam_steps"]) >= 10

    cluster.operator.stop()
    cluster.finish(*learners.values(), *syncs.values())
    commits, report = cluster.commits(), verify(cluster.ledger)
    assert (report.problems, report.replayed) == ([], len(commits))  # so every takeover kept the momentum
    assert {entry.weight for commit in commits[-8:] for entry in commit.merged if entry.learner == "b"} == {0.5}
    for name in "ab":
        assert_same(torch.load(cluster.folder / f"{name}.pt"), cluster.published())


def test_sigterm_sends_the_unsent_work(cluster):
    cluster.start(sync_every=100_000, fragments=2)
    learner = cluster.spawn("spot", *SCRIPT)
    cluster.wait(lambda: cluster.steps_of("spot") > 5, "some steps")
    learner.terminate()
    cluster.finish(learner)
    first, second = cluster.commits()
    assert f"preempted after {first.merged[0].steps} steps" in cluster.log("spot")
    assert "the script's own handler ran" in cluster.log("spot")
    assert (second.merged[0].steps, cluster.state_of("spot")) == (first.merged[0].steps, "left")
