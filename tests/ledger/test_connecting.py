"""A process that starts rides out a short absence of the store, and says what it waits for."""

import pytest

from farflung.ledger import connecting
from farflung.schema.errors import AccessError, UnavailableError
from support.cluster import Learner, in_background
from support.waiting import wait_until


def test_join_and_sync_start_without_redis_and_take_to_it_when_it_comes(
    own_redis_server, make_cluster, tmp_path, caplog
):
    cluster = make_cluster(tmp_path / "run", own_redis_server.url).init()
    own_redis_server.kill()
    cluster.spawn_sync("sync")
    Learner(cluster, "a")
    cluster.wait(lambda: all("through the bucket" in said for said in (caplog.text, cluster.log("sync"))), "both")
    assert "cannot reach Redis" in caplog.text and "cannot reach Redis" in cluster.log("sync")
    own_redis_server.start()
    cluster.wait(lambda: "Redis is back" in caplog.text and "Redis is back" in cluster.log("sync"), "both to return")
    assert cluster.wait(lambda: cluster.status().synchronizers, "the synchronizer")


def test_join_waits_for_the_store(s3_relay, s3_cluster, caplog):
    cluster = s3_cluster.init()
    s3_relay.inject(503)
    joining = in_background(Learner, cluster, "a")
    wait_until(lambda: "answered 503" in caplog.text, "it to say so")
    s3_relay.heal()
    assert joining.result(60).run.name == "a"


def test_a_longer_absence_fails_with_its_cause(s3_relay, s3_cluster, monkeypatch):
    monkeypatch.setattr(connecting, "ABSENCE_S", 1.0)
    cluster = s3_cluster.init()
    s3_relay.inject(503)
    with pytest.raises(UnavailableError, match="answered 503"):
        Learner(cluster, "a")


def test_a_wrong_password_is_an_error_and_not_a_reason_for_the_slow_path(redis_url, make_cluster, tmp_path, caplog):
    cluster = make_cluster(tmp_path / "run", redis_url.replace("//", "//me:hunter2@")).init()
    with pytest.raises(AccessError, match="refused us") as raised:
        Learner(cluster, "a")
    assert "hunter2" not in str(raised.value) + caplog.text
