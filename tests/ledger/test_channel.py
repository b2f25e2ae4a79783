"""A run's typed messages on real Redis."""

import secrets
import struct
from contextlib import closing

import msgpack
import pytest

from farflung.ledger.channel import ANNOUNCEMENTS, LEARNERS, PROGRESS, SYNCHRONIZERS, Channel
from farflung.schema.messages import Call, Committed, Heartbeat, Lease
from farflung.schema.wire import FORMAT, pack
from farflung.transport.bus.redis_bus import RedisBus

RUN = secrets.token_hex(4)


@pytest.fixture
def channel(own_redis_server):
    channel = Channel(RedisBus(own_redis_server.url, RUN, timeout_s=30))
    with closing(channel.bus):
        yield channel


def heartbeat(learner, serial=1):
    return Heartbeat(learner=learner, incarnation=1, serial=serial, state="active")


def test_messages_arrive_as_sent_and_only_posted_ones_stay(channel):
    cursors, call = channel.bus.tail(PROGRESS, ANNOUNCEMENTS), Call(fragment=1, base=2, call=3)
    channel.report(heartbeat("a", 1), post=True)
    channel.report(heartbeat("a", 2), post=False)
    channel.announce(call)
    assert channel.listen(cursors, 0) == [heartbeat("a", 1), heartbeat("a", 2), call]
    assert [posted for _, posted in channel.learners()] == [heartbeat("a", 1)]


def test_what_cannot_be_read_is_skipped_with_one_warning(channel, caplog):
    cursors, committed = channel.bus.tail(ANNOUNCEMENTS), Committed(fragment=0, version=1)
    for junk in (b"", b"\xc1", msgpack.packb({"format": FORMAT + 1}), pack(heartbeat("on-the-wrong-stream"))):
        channel.bus.send(ANNOUNCEMENTS, junk)
    channel.bus.post(LEARNERS, "a", b"junk")
    channel.announce(committed)
    assert (channel.listen(cursors, 0), channel.learners()) == ([committed], [])
    assert len(caplog.records) == 1


def test_a_lease_that_is_not_renewed_runs_out(channel, monkeypatch):
    monkeypatch.setattr("farflung.ledger.channel.LEASE_S", 3600)
    live, dead = Lease(synchronizer="live", capacity=1), Lease(synchronizer="dead", capacity=1)
    channel.renew(live)
    channel.bus.client.hset(f"farflung:{{{RUN}}}:{SYNCHRONIZERS}", "dead", struct.pack("<d", 0) + pack(dead))
    assert [lease for _, lease in channel.leases()] == [live]
