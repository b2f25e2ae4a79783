"""Uploads through a throttled relay: a slow link works, and a dead one times out."""

import random
import threading

import pytest

from farflung.schema.errors import UnavailableError
from farflung.transport.store.interface import PART_BYTES, Patience
from farflung.transport.urls import open_store
from support.relay import TcpRelay
from support.servers import HOST, free_port
from support.stores import GcsEmulator
from support.tools import installed

pytestmark = pytest.mark.server

DATA = random.Random(0).randbytes(2 * PART_BYTES + 1)
"""More than the buffers of a connection hold, and enough for either store to upload it in parts."""


@pytest.fixture(params=["s3", "gcs"])
def link(request, monkeypatch):
    """A store's URL, and the relay through which all its requests go."""
    if request.param == "s3":
        url = request.getfixturevalue("s3_url")
        with TcpRelay(request.getfixturevalue("minio_server").port) as relay:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{relay.port}")
            yield url, relay
        return
    with TcpRelay(free_port()) as relay:
        address = f"http://{HOST}:{relay.port}"  # the emulator tells a large upload where to continue
        with installed(lambda: GcsEmulator("-external-url", address, port=relay.upstream_port)) as server:
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", address)
            yield server.new_store_url(), relay


@pytest.mark.parametrize(("write", "size"), [("put", PART_BYTES), ("put", len(DATA)), ("create", PART_BYTES)])
def test_an_upload_may_take_far_longer_than_connecting_may(link, write, size):
    url, relay = link
    relay.upload_bytes_per_s = size  # a second for all of it
    store = open_store(url, Patience(attempts=1, connect_s=0.2, read_s=60))
    getattr(store, write)("key", DATA[:size])
    assert size < relay.uploaded_bytes < 1.1 * size
    assert open_store(url).get("key", size) == DATA[:size]


@pytest.mark.parametrize("link", ["gcs"], indirect=True)
def test_an_upload_that_keeps_moving_outlasts_every_timeout(link):
    url, relay = link
    data = DATA + DATA[: PART_BYTES + PART_BYTES // 2]
    relay.upload_bytes_per_s = len(data) / 4
    assert open_store(url, Patience(attempts=1, connect_s=2.5, read_s=2.5)).create("key", data)


def creates_despite_a_pause(url, relay):
    store = open_store(url, Patience(attempts=1, connect_s=0.2, read_s=60))
    relay.upload_bytes_per_s = 0
    threading.Timer(1, setattr, (relay, "upload_bytes_per_s", None)).start()
    return store.create("key", DATA[:PART_BYTES])


def test_an_upload_may_pause_for_longer_than_connecting_may(link):
    assert creates_despite_a_pause(*link)


def test_a_proxy_changes_nothing(link, monkeypatch):
    """Both servers take requests in the form that a proxy gets, so the relay can stand in for one."""
    url, relay = link
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{HOST}:{relay.port}")
    assert creates_despite_a_pause(url, relay)


def test_an_upload_that_stands_still_times_out(link):
    url, relay = link
    relay.upload_bytes_per_s = 0
    store = open_store(url, Patience(attempts=1, read_s=0.2))
    for write in (store.put, store.create):
        with pytest.raises(UnavailableError, match=r"cannot reach the store.*check the network"):
            write("key", DATA[:PART_BYTES])
