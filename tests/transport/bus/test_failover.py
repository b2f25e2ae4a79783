"""A failover without Sentinel: the address moves to a new primary, and open connections stay on the old one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from farflung.schema.errors import UnavailableError
from farflung.transport.bus import redis_bus as bus_module
from farflung.transport.bus.redis_bus import RedisBus
from support.relay import TcpRelay
from support.servers import HOST, RedisServer
from support.tools import installed
from support.waiting import wait_until

CALLS = {
    "send": lambda bus: bus.send("a", b"x"),
    "post": lambda bus: bus.post("board", "name", b"x"),
    "unpost": lambda bus: bus.unpost("board", ["name"]),
    "tail": lambda bus: bus.tail("a"),
    "read": lambda bus: bus.read({"a": b"0-0"}, 0),
    "board": lambda bus: bus.board("board"),
}


class Failover:
    def __init__(self, stack, old):
        self.old = stack.enter_context(old.client())
        self._new = stack.enter_context(installed(RedisServer))
        self._relay = stack.enter_context(TcpRelay(old.port))
        self.bus = stack.enter_context(closing(RedisBus(f"redis://{HOST}:{self._relay.port}", "run", 60)))
        self.on_new = stack.enter_context(closing(RedisBus(self._new.url, "run", 60)))
        self.bus.post("board", "name", b"old")
        pool = self.bus.client.connection_pool
        for connection in [pool.get_connection() for _ in range(3)]:
            pool.release(connection)

    def switch(self):
        self._relay.upstream_port = self._new.port

    def demote(self):
        """The old primary cannot sign in to the new one, so it never catches up."""
        self.old.config_set("masteruser", "nobody", "masterauth", "wrong")
        self.old.replicaof(HOST, self._new.port)

    def left_the_old_server(self):
        return self.old.info("clients")["connected_clients"] == 1


@pytest.fixture
def failover(own_redis_server, monkeypatch):
    monkeypatch.setattr(bus_module, "_ROLE_GOOD_FOR_S", float("inf"))
    with ExitStack() as stack:
        yield Failover(stack, own_redis_server)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        *((call, "ReadOnlyError") for call in ("send", "post", "unpost")),
        *((call, "MasterDownError") for call in ("tail", "read", "board")),
    ],
)
def test_one_refusal_moves_every_connection_to_the_new_primary(failover, call, error):
    failover.old.config_set("replica-serve-stale-data", "no" if error == "MasterDownError" else "yes")
    failover.switch()
    failover.demote()
    with pytest.raises(UnavailableError, match=f"is a replica.*{error}.*address of the primary"):
        CALLS[call](failover.bus)
    wait_until(failover.left_the_old_server, "the old connections to close")
    failover.bus.post("board", "name", b"new")
    assert failover.on_new.board("board")["name"][1] == b"new"


def test_a_server_that_is_loading_is_left_too(failover):
    failover.switch()
    with pytest.raises(UnavailableError, match="still loading"), failover.bus.translated():
        failover.bus.client.eval("return redis.error_reply('LOADING Redis is loading the dataset in memory')", 0)
    wait_until(failover.left_the_old_server, "the old connections to close")


def test_a_read_that_is_blocked_ends_unharmed_and_the_next_is_on_the_new_primary(failover):
    bus, cursors = failover.bus, failover.bus.tail("a")
    failover.switch()
    failover.demote()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(wait_until, lambda: bus.read(cursors, 30))
        (blocked,) = wait_until(lambda: [c["id"] for c in failover.old.client_list() if "b" in c["flags"]])
        with pytest.raises(UnavailableError):
            bus.send("a", b"refused")
        bus.send("a", b"after")
        assert failover.old.client_unblock(blocked)  # as if its wait were over
        assert reading.result() == [("a", b"after")]
    wait_until(failover.left_the_old_server, "the old connections to close")


@pytest.mark.parametrize("sees", [lambda bus: bus.read({"a": b"0-0"}, 0), lambda bus: "new" in bus.board("board")])
def test_a_client_that_only_reads_does_not_stay_on_a_stale_replica(failover, monkeypatch, sees):
    failover.switch()
    failover.demote()
    failover.on_new.send("a", b"x")
    failover.on_new.post("board", "new", b"x")
    assert not sees(failover.bus)
    monkeypatch.setattr(bus_module, "_ROLE_GOOD_FOR_S", 0)
    assert wait_until(lambda: sees(failover.bus), "the reader to find the new primary")
