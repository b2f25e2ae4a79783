"""A process that starts rides out a short absence of the store or Redis, and says what it waits for."""

import pytest

from farflung.ledger import connecting
from farflung.schema.errors import UnavailableError
from support.cluster import Learner, in_background
from support.waiting import wait_until


def test_join_and_sync_wait_for_redis(own_redis_server, make_cluster, tmp_path, caplog):
    cluster = make_cluster(tmp_path / "run", own_redis_server.url).init()
    own_redis_server.kill()
    cluster.spawn_sync("sync")
    joining = in_background(Learner, cluster, "a")
    cluster.wait(lambda: "Waiting up to" in caplog.text and "Waiting up to" in cluster.log("sync"), "both to say so")
    own_redis_server.start()
    assert "cannot reach Redis" in caplog.text and joining.result(60).run.name == "a"
    cluster.wait(lambda: cluster.status().synchronizers, "the synchronizer")


def test_join_waits_for_the_store(s3_relay, s3_cluster, caplog):
    cluster = s3_cluster.init()
    s3_relay.inject(503)
    joining = in_background(Learner, cluster, "a")
    wait_until(lambda: "answered 503" in caplog.text, "it to say so")
    s3_relay.heal()
    assert joining.result(60).run.name == "a"


def test_a_longer_absence_fails_with_its_cause(own_redis_server, make_cluster, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(connecting, "ABSENCE_S", 1.0)
    cluster = make_cluster(tmp_path / "run", own_redis_server.url.replace("//", "//me:hunter2@")).init()
    own_redis_server.kill()
    with pytest.raises(UnavailableError, match="cannot reach Redis") as raised:
        Learner(cluster, "a")
    assert "hunter2" not in str(raised.value) + caplog.text
