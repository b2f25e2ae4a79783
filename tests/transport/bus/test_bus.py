"""The bus, on real Redis and on the embedded one."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from fakeredis import TcpFakeServer

from farflung.schema.errors import UnavailableError
from farflung.transport.bus.redis_bus import STREAM_LENGTH, RedisBus
from support.relay import TcpRelay
from support.servers import HOST
from support.waiting import wait_until

FUTURE_ID = b"99999999999999-0"


@pytest.fixture(params=[pytest.param("redis", marks=pytest.mark.server), "embedded"])
def port(request):
    if request.param == "redis":
        yield request.getfixturevalue("own_redis_server").port
        return
    with TcpFakeServer((HOST, 0)) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.fixture
def connect():
    buses, run = [], secrets.token_hex(4)

    def connect(port, namespace=run, options="", timeout_s=30):
        buses.append(RedisBus(f"redis://{HOST}:{port}{options}", namespace, timeout_s))
        return buses[-1]

    yield connect
    for bus in buses:
        bus.close()


@pytest.fixture
def bus(connect, port):
    return connect(port)


def drain(bus, cursors):
    messages = []
    while batch := bus.read(cursors, 0):
        messages += batch
    return messages


def test_every_reader_gets_each_later_message_once_and_in_order(bus):
    bus.send("a", b"before")
    readers = [bus.tail("a", "b"), bus.tail("a", "b")]
    sent = [("a", b"\x00\xff%d" % number) for number in range(250)] + [("b", b"")]
    for stream, message in sent:
        bus.send(stream, message)
    for cursors in readers:
        assert sorted(drain(bus, cursors), key=lambda item: item[0]) == sent


def test_a_waiting_reader_gets_what_another_client_sends(bus, connect, port):
    cursors = bus.tail("a")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(wait_until, lambda: bus.read(cursors, 10))
        connect(port).send("a", b"hello")
        assert reading.result() == [("a", b"hello")]


def test_a_wait_longer_than_the_socket_timeout_is_no_outage(connect, redis_server):
    bus = connect(redis_server.port, timeout_s=2)
    assert bus.read(bus.tail("a"), 60) == []


def test_runs_do_not_hear_each_other(bus, connect, port):
    other, cursors = connect(port, "other"), bus.tail("a")
    other.send("a", b"x")
    other.post("board", "name", b"x")
    assert (bus.read(cursors, 0), bus.board("board")) == ([], {})


def test_a_stream_is_bounded_and_keeps_the_newest(connect, redis_server):
    bus = connect(redis_server.port)
    cursors = bus.tail("a")
    for number in range(STREAM_LENGTH + 300):
        bus.send("a", b"%d" % number)
    kept = drain(bus, cursors)
    assert STREAM_LENGTH <= len(kept) < STREAM_LENGTH + 300
    assert kept[-1] == ("a", b"%d" % (STREAM_LENGTH + 299))


def test_a_board_keeps_each_names_latest_post_and_ages_it(bus):
    for name, message in (("x", b"1"), ("y", b"2"), ("x", b"3")):
        bus.post("board", name, message)
    assert {name: post for name, (_, post) in bus.board("board").items()} == {"x": b"3", "y": b"2"}
    first_age_s = bus.board("board")["x"][0]
    wait_until(lambda: bus.board("board")["x"][0] > first_age_s, "the post to age")
    bus.unpost("board", ["x", "unknown"])
    bus.unpost("board", [])
    assert list(bus.board("board")) == ["y"]


def test_entries_from_other_programs_do_no_harm(connect, port):
    bus = connect(port, "run")
    cursors = bus.tail("a")
    bus.client.xadd("farflung:{run}:a", {"other": "field"})
    bus.client.hset("farflung:{run}:board", "short", b"x")
    assert (bus.read(cursors, 0), bus.board("board")) == ([("a", b"")], {})


def test_a_url_cannot_change_the_shape_of_replies(connect, port):
    bus = connect(port, options="/0?protocol=3&decode_responses=true")
    cursors = bus.tail("a")
    bus.send("a", b"\xff")
    assert bus.read(cursors, 0) == [("a", b"\xff")]


def test_a_cursor_recovers_when_ids_start_lower_after_a_flush(connect, port):
    bus = connect(port, "run")
    bus.client.xadd("farflung:{run}:a", {"m": "from a server whose clock was ahead"}, id=FUTURE_ID)
    cursors = bus.tail("a")
    bus.client.flushall()
    bus.send("a", b"after")
    assert wait_until(lambda: bus.read(cursors, 0)) == [("a", b"after")]


def test_a_busy_stream_does_not_hide_a_stuck_cursor(bus):
    cursors = bus.tail("busy")
    bus.read(cursors, 0)
    cursors["stuck"] = FUTURE_ID
    bus.send("stuck", b"found")

    def heard():
        bus.send("busy", b"noise")
        return [message for stream, message in bus.read(cursors, 0) if stream == "stuck"]

    assert wait_until(heard, "the stuck cursor to recover") == [b"found"]


def test_the_same_client_and_cursors_work_after_a_restart(connect, own_redis_server):
    bus = connect(own_redis_server.port)
    bus.send("a", b"before")
    bus.post("board", "x", b"before")
    cursors = bus.tail("a")
    own_redis_server.kill()
    with pytest.raises(UnavailableError):
        bus.read(cursors, 0)
    own_redis_server.start()
    bus.send("a", b"after")
    assert wait_until(lambda: bus.read(cursors, 0)) == [("a", b"after")]
    assert bus.board("board") == {}


@pytest.mark.parametrize(("direction", "arrived"), [("drop_requests", []), ("drop_replies", [("a", b"in doubt")])])
def test_dropped_traffic_times_out_and_duplicates_nothing(connect, redis_server, direction, arrived):
    with TcpRelay(redis_server.port) as relay:
        bus = connect(relay.port, timeout_s=1)
        cursors = bus.tail("a")
        setattr(relay, direction, True)
        with pytest.raises(UnavailableError, match="TimeoutError"):
            bus.send("a", b"in doubt")
        setattr(relay, direction, False)
        bus.send("a", b"after")
        assert drain(bus, cursors) == [*arrived, ("a", b"after")]


def test_a_full_redis_is_not_reported_as_unreachable(own_redis_server):
    own_redis_server.client().config_set("maxmemory", 1)
    with closing(RedisBus(own_redis_server.url, "run")) as bus, pytest.raises(UnavailableError, match="free memory"):
        bus.send("a", b"x")


def test_asking_for_the_role_does_no_harm_on_a_primary_or_where_there_is_no_info(bus, monkeypatch):
    monkeypatch.setattr("farflung.transport.bus.redis_bus._ROLE_GOOD_FOR_S", 0)
    client = bus.client
    bus.post("board", "name", b"x")
    assert (list(bus.board("board")), bus.tail("a")) == (["name"], {"a": b"0-0"})
    assert bus.client is client


def test_no_key_has_a_time_to_live_so_the_volatile_policies_evict_none(connect, own_redis_server):
    bus = connect(own_redis_server.port)
    bus.send("a", b"x")
    bus.post("board", "name", b"x")
    assert [bus.client.ttl(key) for key in bus.client.scan_iter()] == [-1, -1]
