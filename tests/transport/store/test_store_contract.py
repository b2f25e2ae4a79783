"""What every kind of store must do. A new kind joins by adding a line to `KINDS`."""

import io
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest

from farflung.schema.errors import CorruptError, UnavailableError
from farflung.transport.store.interface import PART_BYTES, MissingError, Store
from farflung.transport.urls import open_store
from support.waiting import wait_until

KINDS: dict[str, Callable[[pytest.FixtureRequest], str]] = {
    "directory": lambda request: str(request.getfixturevalue("tmp_path") / "run"),
    "s3": lambda request: request.getfixturevalue("s3_url"),
    "seaweedfs": lambda request: request.getfixturevalue("seaweed_url"),
    "azure": lambda request: request.getfixturevalue("azure_url"),
    "gcs": lambda request: request.getfixturevalue("gcs_url"),
}


@pytest.fixture(
    params=[kind if kind == "directory" else pytest.param(kind, marks=pytest.mark.server) for kind in KINDS]
)
def url(request: pytest.FixtureRequest) -> str:
    return KINDS[request.param](request)


@pytest.fixture
def store(url: str) -> Store:
    return open_store(url)


def listed(store: Store, prefix: str = "") -> list[str]:
    return [entry.key for entry in store.entries(prefix)]


@pytest.mark.parametrize("size", [0, 1, 1000, PART_BYTES, PART_BYTES + 1, 3 * PART_BYTES + 5])
def test_an_object_comes_back_whole(store, size):
    data = random.Random(size).randbytes(size)
    store.put("a/object", data)
    assert store.get("a/object", size) == data
    assert [(entry.key, entry.size) for entry in store.entries("a/")] == [("a/object", size)]


def test_folders_are_listed_without_what_they_hold(store):
    assert store.folders() == []
    for key in ("top", "b/one", "a/deep/two", "a/three"):
        store.put(key, b"x")
    assert store.folders() == ["a", "b"]


def test_files_are_taken_from_their_start_and_replaced_whole(store):
    source, target = io.BytesIO(), io.BytesIO(b"something much longer")
    source.write(b"short")
    store.put("key", source)
    store.download("key", target, 100)
    assert target.read() == b"short"


def test_put_replaces_and_another_client_sees_it(store, url):
    store.put("key", b"old")
    store.put("key", b"new")
    assert open_store(url).get("key", 3) == b"new"


def test_keys_may_hold_what_names_and_layouts_put_in_them(store):
    key = "saves/eu-1_a.@/00000001-0000000002.state"
    assert store.create(key, b"x")
    assert listed(store, "saves/eu-1_a.@/") == [key]


def test_a_missing_object_is_named(store):
    store.put("folder/other", b"x")
    for key in ("absent", "folder/absent", "folder"):
        assert not store.exists(key)
        with pytest.raises(MissingError, match=key):
            store.get(key, 10)


@pytest.mark.parametrize(("size", "limit"), [(1, 0), (101, 100), (PART_BYTES + 2, PART_BYTES + 1)])
def test_an_object_over_its_limit_is_refused_before_any_of_it_is_kept(store, size, limit):
    store.put("key", bytes(size))
    file = io.BytesIO()
    with pytest.raises(CorruptError, match=f"{size:,} bytes"):
        store.download("key", file, limit)
    assert file.getvalue() == b""


@pytest.mark.parametrize("rival", [b"", b"one", b"equal", b"a longer one"])
def test_create_never_replaces(store, rival):
    assert store.create("key", rival)
    assert not store.create("key", b"other")
    assert store.get("key", 100) == rival


def test_a_race_of_many_writers_has_one_winner(store, request):
    writers, races = 16, 1 if "seaweedfs" in request.node.name else 5  # there, each race takes seconds
    barrier = threading.Barrier(writers)

    def write(key: str, writer: int) -> bool:
        barrier.wait()
        return store.create(key, b"writer %02d" % writer)

    with ThreadPoolExecutor(writers) as pool:
        for key in (f"races/{number}" for number in range(races)):
            won = list(pool.map(write, [key] * writers, range(writers)))
            assert won.count(True) == 1
            assert store.get(key, 100) == b"writer %02d" % won.index(True)


def test_a_writer_recognises_its_own_write_when_the_reply_was_lost(store, monkeypatch):
    create, outcomes = store._create, []

    def lose_first_reply(key: str, data: bytes) -> bool:
        outcomes.append(create(key, data))
        if len(outcomes) == 1:
            raise UnavailableError("the reply was lost")
        return outcomes[-1]

    monkeypatch.setattr(store, "_create", lose_first_reply)
    assert store.create("key", b"ours")
    assert outcomes == [True, False]


def test_a_reader_never_sees_part_of_a_write(store):
    versions = [bytes([number]) * 300_000 for number in range(10)]
    store.put("key", versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [store.put("key", data) for data in versions])
        while not writing.done():
            assert versions.count(store.get("key", 300_000)) == 1
        writing.result()
    assert store.get("key", 300_000) == versions[-1]


def test_the_probe_passes_and_leaves_nothing(store):
    assert store.honours_create_only("probes/1")
    assert listed(store) == []


def test_entries_are_those_under_the_prefix_in_key_order(store):
    for key in ("b/2", "a/x/1", "b/10", "ab/1", "top"):
        store.put(key, b"x")
    assert listed(store) == ["a/x/1", "ab/1", "b/10", "b/2", "top"]
    assert listed(store, "a/") == ["a/x/1"]
    assert listed(store, "nothing/") == []


def test_a_run_does_not_see_a_neighbour_whose_name_starts_the_same(store, url):
    open_store(url + "2").put("key", b"x")
    assert listed(store) == []
    assert not store.exists("key")


def test_lists_and_deletes_go_past_a_thousand_keys(store):
    keys = [f"many/{number:04d}" for number in range(1003)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: store.put(key, b""), keys))
    assert listed(store, "many/") == keys
    store.delete(keys[1:])
    assert listed(store, "many/") == keys[:1]


def test_deleting_twice_is_harmless_and_frees_the_key(store):
    store.put("a/1", b"x")
    for keys in (["a/1"], ["a/1"], ["a/1", "a/2"], []):
        store.delete(keys)
    assert not store.exists("a/1")
    assert store.create("a/1", b"again")


def test_sweeping_spares_whole_objects(store):
    store.put("a/1", b"x")
    store.sweep(older_than_s=-60)
    assert listed(store) == ["a/1"]


def test_a_stamp_is_the_same_for_every_client_and_over_time(store, url):
    store.create("key", b"x")
    stamp = store.stamp("key")
    store.get("key", 1)
    store.put("other", b"y")
    assert not store.create("key", b"y")
    assert open_store(url).stamp("key") == store.stamp("key") == stamp


def test_a_copy_in_another_place_has_another_stamp(store, url):
    store.create("key", b"x")
    copy, written = open_store(url + "2"), store.stamp("key").time
    wait_until(lambda: time.time() > written + 0.02, "a file system's clock to tick")
    copy.create("key", store.get("key", 1))
    assert copy.stamp("key") != store.stamp("key")


def test_an_object_that_is_deleted_and_written_again_has_a_new_stamp(store):
    stamps = set()
    for number in range(10):
        store.create("key", b"%d" % number)
        stamps.add(store.stamp("key"))
        store.delete(["key"])
    assert len(stamps) == 10


def test_a_missing_object_has_no_stamp(store):
    store.put("folder/other", b"x")
    for key in ("absent", "folder/absent", "folder"):
        with pytest.raises(MissingError, match=key):
            store.stamp(key)
