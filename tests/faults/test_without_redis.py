"""Redis is the fast path, and the bucket the slow one."""

import select
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from farflung.ledger.buses.address import public_url, read_address
from farflung.ledger.channel import Channel
from farflung.ledger.verify import verify
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status
from support.cluster import Learner, in_background, step_until
from support.servers import RedisServer, free_port
from support.tls import Authority, TlsMinio, TlsRedis
from support.waiting import wait_until

SCRIPT = ("-m", "support.script")


def merges(cluster, *names):
    """Until every fragment has merged all of them once more."""
    since = {head.fragment: head.version for head in cluster.ledger.heads()}

    def merged():
        later = [commit for commit in cluster.commits() if commit.version > since.get(commit.fragment, 0)]
        return all(any(entry.learner == name for commit in later for entry in commit.merged) for name in names)

    cluster.wait(merged, f"{names} to merge")


def slow(cluster):
    status = cluster.status()
    return {one.name for one in (*status.learners, *status.synchronizers) if one.slow_path}


def test_a_run_finishes_though_redis_is_gone_for_good(own_redis_server, make_cluster, tmp_path):
    cluster = make_cluster(tmp_path / "run", own_redis_server.url).init(sync_every=8, fragments=2)
    children = [cluster.spawn_sync("s"), *(cluster.spawn(name, *SCRIPT) for name in "ab")]
    merges(cluster, "a", "b")
    own_redis_server.kill()
    cluster.wait(lambda: slow(cluster) == {"a", "b", "s"}, "all to take the slow path")
    merges(cluster, "a", "b")
    status = cluster.status()
    assert status.bus == "unreachable" and "slow_path" in [one.code for one in status.warnings if not one.critical]
    cluster.operator.stop()
    cluster.finish(*children)
    assert cluster.status().state == "finished" and verify(cluster.ledger).problems == []


def test_learners_follow_the_services_to_another_address_and_leave_the_bucket(own_redis_server, make_cluster, tmp_path):
    cluster = make_cluster(tmp_path / "run", own_redis_server.url).init(sync_every=8, fragments=2)
    synchronizer = cluster.spawn_sync("s")
    cluster.wait(lambda: read_address(cluster.ledger), "the address")
    cluster.spawn("a", *SCRIPT, FARFLUNG_REDIS="")
    merges(cluster, "a")
    assert cluster.learner("a").slow_path == ""
    synchronizer.kill()
    own_redis_server.kill()
    with RedisServer() as moved:
        cluster.spawn("t", "-m", "farflung_services.cli", "sync", FARFLUNG_REDIS=moved.url)
        board = Channel.open(moved.url, cluster.ledger)
        cluster.wait(
            lambda: [beat for _, beat in board.learners() if not beat.slow_path], "the learner on the new Redis"
        )
        merges(cluster, "a")
        assert [beat.incarnation for _, beat in board.learners()] == [1]
        found = build_status(Observer.open(cluster.store, None).observe())
        assert (found.bus, [one.state for one in found.learners]) == ("ok", ["active"])


class Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.targets.add(self.path)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (near := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[near].sendall(data)

    def log_message(self, *_):
        pass


def test_a_learner_with_only_a_proxy_merges_pauses_and_shows(redis_url, make_cluster, tmp_path, monkeypatch):
    with TlsMinio(Authority(tmp_path)) as minio, ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as proxy:
        for name, value in (
            minio.env | {"AWS_CA_BUNDLE": minio.authority, "FARFLUNG_REDIS_ADVERTISE": f"127.0.0.1:{free_port()}"}
        ).items():
            monkeypatch.setenv(name, value)
        proxy.targets, proxy.block_on_close = set(), False
        in_background(proxy.serve_forever)
        cluster = make_cluster(minio.new_store_url(), redis_url).start(sync_every=100, fragments=2)
        through = {"HTTPS_PROXY": f"http://127.0.0.1:{proxy.server_port}", "NO_PROXY": "", "no_proxy": ""}
        children = [cluster.spawn("far", *SCRIPT, FARFLUNG_REDIS="", **through), cluster.spawn("near", *SCRIPT)]
        merges(cluster, "far", "near")
        assert slow(cluster) == {"far"} and proxy.targets == {f"127.0.0.1:{minio.port}"}
        cluster.operator.pause("far")
        cluster.wait(
            lambda: {beat.learner: beat.state for _, beat in cluster.channel.learners()}["far"] == "paused", "it"
        )
        cluster.operator.resume("far")
        merges(cluster, "far")
        cluster.operator.stop()
        cluster.finish(*children)
        cluster.wait(lambda: cluster.state_of("far") == "left", "its goodbye")
        cluster.stop_synchronizers()
        proxy.shutdown()


def test_a_run_needs_no_redis_at_all(make_cluster, tmp_path):
    cluster = make_cluster(tmp_path / "run", None).start(sync_every=4, fragments=1)
    learner = Learner(cluster, "a")
    step_until([learner], lambda: cluster.version() > 1, "rounds")
    learner.run.leave()
    assert cluster.status().tokens == 16 * learner.run.steps


def test_while_redis_is_well_the_bucket_carries_no_message(s3_relay, s3_cluster):
    s3_cluster.start(sync_every=4, fragments=1)
    learner = Learner(s3_cluster, "a")
    step_until([learner], lambda: s3_relay.count("HEAD", "knock") > 1 and s3_cluster.version() > 3, "some looks")
    assert [entry.key for entry in s3_cluster.ledger.entries("bus/")] == ["bus/services/redis"]
    assert s3_relay.count("PUT", "bus/") == 1


@pytest.mark.server
def test_the_bucket_has_the_certificate_and_not_the_password(make_cluster, tmp_path, monkeypatch):
    with TlsRedis(Authority(tmp_path)) as server:
        server.client().config_set("requirepass", "p@ss word")
        url = server.url.replace("://", "://:p%40ss%20word@")
        cluster = make_cluster(tmp_path / "run", url).start()
        address = wait_until(lambda: read_address(cluster.ledger), "the address")
        assert "word" not in address and str(tmp_path) not in address and "ssl_ca_data" in address
        assert "FARFLUNG_REDIS_PASSWORD" in Observer.open(cluster.store, None).listen().problem
        monkeypatch.setenv("FARFLUNG_REDIS_PASSWORD", "p@ss word")
        assert Observer.open(cluster.store, None).listen().state == "ok"
        cluster.stop_synchronizers()


def test_an_address_in_the_bucket_names_no_file_and_no_secret():
    given = "rediss://user:secret@a:1,b:2/3?sentinel=main&sentinel_password=secret&ssl_keyfile=/etc/key"
    assert public_url(given) == "rediss://a:1,b:2/3?sentinel=main"
    assert public_url("unix:///run/redis.sock") is None
