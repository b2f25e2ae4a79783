"""Learners go on while the store, Redis or every synchronizer is away, and merge when it returns."""

import gc

import pytest
import torch

from farflung.ledger.verify import verify
from farflung.protocol.learner import machine
from farflung.schema.errors import ConflictError, UnmergedWorkError
from support.cluster import Learner, assert_same, step_until
from support.relay import TcpRelay
from support.waiting import wait_until


def more_rounds(cluster, learner, count=2):
    target = cluster.version() + count
    step_until([learner], lambda: cluster.version() >= target, "more rounds")


def warnings(caplog, text):
    return [r for r in caplog.records if r.name.startswith("farflung.learner") and text in r.getMessage()]


def live_tensors():
    gc.collect()
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


def train_through(learner, caplog, text):
    step_until([learner], lambda: warnings(caplog, text), "a warning")
    before = live_tensors()
    for _ in range(1500):
        learner.step()
    assert live_tensors() < before + 40
    assert len(warnings(caplog, text)) == 1


def test_without_a_synchronizer(cluster, caplog, monkeypatch):
    monkeypatch.setattr(machine, "SILENT_S", 2.0)
    cluster.start(sync_every=4, fragments=2)
    learner = Learner(cluster, "a")
    more_rounds(cluster, learner)
    cluster.stop_synchronizers()
    caplog.clear()
    train_through(learner, caplog, "no synchronizer is running")
    cluster.sync()
    more_rounds(cluster, learner, 3)
    for fragment in range(2):  # the work done meanwhile is merged, not overwritten
        assert max(c.merged[0].steps for c in cluster.commits() if c.fragment == fragment) > 700


def test_with_redis_silently_dropping_traffic(redis_server, make_cluster, tmp_path, caplog):
    with TcpRelay(redis_server.port) as relay:
        cluster = make_cluster(tmp_path / "run", f"redis://127.0.0.1:{relay.port}").start(sync_every=4, fragments=2)
        learner = Learner(cluster, "a")
        more_rounds(cluster, learner)
        relay.drop_requests = relay.drop_replies = True
        step_until([learner], lambda: "Messages go through the bucket" in caplog.text, "a warning")
        more_rounds(cluster, learner)
        relay.drop_requests = relay.drop_replies = False
        more_rounds(cluster, learner)
        learner.run.leave()
        cluster.stop_synchronizers()


def test_without_the_store(s3_relay, s3_cluster, caplog):
    s3_cluster.start(sync_every=4, fragments=2)
    learner = Learner(s3_cluster, "a")
    more_rounds(s3_cluster, learner)
    s3_relay.inject(503)
    train_through(learner, caplog, "answered 503")
    s3_relay.heal()
    more_rounds(s3_cluster, learner)
    assert verify(s3_cluster.ledger).problems == []


def test_a_bad_store_applies_nothing_twice_or_by_half(s3_relay, s3_cluster):
    s3_cluster.start(sync_every=4, fragments=1)
    learner = Learner(s3_cluster, "a")
    for fault, method, path in [
        ("lose reply", "PUT", "commits/0000"),
        (409, "PUT", "commits/0000"),
        ("reset", "PUT", "contributions/"),
        ("corrupt", "GET", "contributions/"),
        ("corrupt", "GET", "updates/"),
        ("truncate", "GET", "updates/"),
    ]:
        seen = s3_relay.count(method, path)
        s3_relay.inject(fault, method, path, times=2)
        more_rounds(s3_cluster, learner, 3)
        assert s3_relay.count(method, path) > seen + 2
    learner.run.leave()
    assert_same(learner.model.state_dict(), s3_cluster.published())
    assert verify(s3_cluster.ledger).problems == []
    assert not any(commit.rejected for commit in s3_cluster.commits())


def test_leaving_gives_up_in_time_and_says_so(cluster):
    learner = Learner(cluster.init(), "a", leave_timeout_s=0.5)
    learner.step()
    with pytest.raises(UnmergedWorkError, match="before the last work has merged"):
        learner.run.leave()
    cluster.sync()  # its notice outlives it
    wait_until(lambda: cluster.version() == 1, "the work to merge after all")


def test_a_store_without_create_only_needs_the_single_synchronizer_mode(s3_relay, s3_cluster, make_cluster):
    s3_cluster.init()
    s3_relay.inject("ignore condition")
    with pytest.raises(ConflictError, match="does not honour create-only"):
        s3_cluster.sync().done.result(60)

    single = make_cluster(s3_cluster.store + "-single", s3_cluster.redis).start(single_synchronizer=True, sync_every=4)
    more_rounds(single, Learner(single, "a"))
    with pytest.raises(ConflictError, match="created with single_synchronizer"):
        single.sync().done.result(60)


def test_synchronizers_hold_only_their_own_fragments(cluster):
    cluster.init(sync_every=4, fragments=3)
    learner, first = Learner(cluster, "a"), cluster.sync(max_fragments=2)
    wait_until(lambda: len(first.driver.owned_fragments()) == 2, "two fragments")
    second = cluster.sync(max_fragments=2)
    more_rounds(cluster, learner)
    held = [owned.index for synchronizer in (first, second) for owned in synchronizer.driver.owned_fragments()]
    assert sorted(held) == [0, 1, 2]
