"""A run's records: creating it, its commit chains, its admin chain and its claims."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from farflung.ledger.ledger import READS, Ledger
from farflung.schema import keys
from farflung.schema.control import AdminAction
from farflung.schema.errors import ConflictError, CorruptError, NewerFormatError, NotFoundError
from farflung.schema.layout import plan_layout
from farflung.schema.records import Bundle, Commit, Genesis
from farflung.schema.settings import Settings
from farflung.schema.tensors import TensorSpec
from farflung.schema.wire import FORMAT, pack
from farflung.transport.urls import open_store


def start(url, **settings):
    ledger = Ledger.create(open_store(url), Settings(**settings))
    genesis = Genesis(
        run=ledger.manifest.run,
        nonce=ledger.runtime.nonce(),
        time=0,
        learner="a",
        layout=plan_layout([TensorSpec(name="w", shape=(128,), dtype="float32", role="trainable")], 2),
        hashes=("first", "second"),
        base=Bundle(),
        fingerprints=(),
    )
    assert ledger.write_once(keys.GENESIS, genesis)
    return ledger


def record(ledger, version):
    return Commit(run=ledger.manifest.run, nonce=ledger.runtime.nonce(), time=0, fragment=0, version=version, hash="h")


def write_chain(ledger, root, first, last):
    """Straight to disk, which is quicker than a durable write for each."""
    (root / keys.commit(0, 1)).parent.mkdir(exist_ok=True)
    for version in range(first, last + 1):
        (root / keys.commit(0, version)).write_bytes(pack(record(ledger, version)))


def watch(ledger, monkeypatch):
    """Every request that the ledger makes from now on."""
    requests = []
    for name in ("exists", "get", "entries"):
        method = getattr(ledger.store, name)
        monkeypatch.setattr(ledger.store, name, lambda *a, n=name, m=method: requests.append(n) or m(*a))
    return requests


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.server)])
def url(request, tmp_path):
    return str(tmp_path / "run") if request.param == "directory" else request.getfixturevalue("s3_url")


def test_a_missing_run_says_how_to_make_one(url):
    with pytest.raises(NotFoundError, match=r"no run in .*farflung init"):
        Ledger.open(url)


@pytest.mark.parametrize("single", [False, True])
def test_creating_a_run_in_a_missing_bucket_names_the_bucket(s3_url, single):
    with pytest.raises(NotFoundError, match="'no-such-bucket' does not exist"):
        Ledger.create(open_store("s3://no-such-bucket/run"), Settings(single_synchronizer=single))


def test_creators_that_race_all_get_one_run(url):
    store = open_store(url)
    with ThreadPoolExecutor(6) as pool:
        runs = set(pool.map(lambda _: Ledger.create(store, Settings()).manifest.run, range(6)))
    assert runs == {Ledger.open(url).manifest.run}
    assert [entry.key for entry in store.entries("")] == [keys.spare(keys.MANIFEST), keys.MANIFEST]


def test_other_settings_in_the_same_place_are_refused_by_name(url):
    ledger = start(url, quorum=2)
    ledger.record_action(AdminAction(action="set", settings={"quorum": 3}), "admin")
    for quorum in (2, 3):
        assert Ledger.create(ledger.store, Settings(quorum=quorum)).manifest == ledger.manifest
    with pytest.raises(ConflictError, match=r"different run \(quorum is 3 there and 4 here\); choose another store"):
        Ledger.create(ledger.store, Settings(quorum=4))


@pytest.mark.parametrize(("first", "second"), [({"merge": "mean"}, {}), ({}, {"merge": "mean"}), ({}, {"carry": 0})])
def test_a_setting_that_only_one_side_has_chosen_is_a_difference(tmp_path, first, second):
    ledger = start(str(tmp_path), **first)
    with pytest.raises(ConflictError, match=f"different run .{next(iter(first | second))} is"):
        Ledger.create(ledger.store, Settings(**second))


@pytest.mark.parametrize("left", ["commits", "admin"])
def test_the_remains_of_a_run_are_not_built_on(tmp_path, left):
    ledger = start(tmp_path)
    ledger.record_action(AdminAction(action="stop"), "admin")
    (tmp_path / keys.MANIFEST).unlink()
    for folder in {"commits", "admin"} - {left}:
        shutil.rmtree(tmp_path / folder)
    with pytest.raises(ConflictError, match="remains of a different run"):
        Ledger.create(ledger.store, Settings())


def test_a_process_that_outlives_its_run_cannot_write_into_the_next(tmp_path):
    stale = start(tmp_path)
    shutil.rmtree(tmp_path)
    with pytest.raises(ConflictError, match="moved or deleted"):
        stale.record_action(AdminAction(action="stop"), "admin")
    fresh = start(tmp_path)
    for write in (
        lambda: stale.record_action(AdminAction(action="stop"), "admin"),
        lambda: stale.write_once(keys.commit(0, 1), record(stale, 1)),
        lambda: stale.claim("a"),
        stale.genesis,
    ):
        with pytest.raises(ConflictError, match="now holds a different run"):
            write()
    assert (fresh.control().position, fresh.head(0).version, fresh.claim("a")) == (0, 0, 1)


@pytest.mark.parametrize("fault", ["ignore condition", 501])
def test_a_store_without_create_only_writes_needs_the_promise_of_one_synchronizer(s3_url, s3_relay, fault):
    s3_relay.inject(fault, "PUT", when=lambda request: "if-none-match" in request.headers)
    with pytest.raises(ConflictError, match="single_synchronizer=true"):
        start(s3_url)
    assert open_store(s3_url).entries("") == []
    ledger = start(s3_url, single_synchronizer=True)
    first = record(ledger, 1)
    assert ledger.write_once(keys.commit(0, 1), first)
    assert not ledger.write_once(keys.commit(0, 1), record(ledger, 1))
    assert ledger.head(0) == first


def test_a_run_without_weights_has_no_heads(tmp_path):
    ledger = Ledger.create(open_store(tmp_path), Settings())
    assert ledger.heads() == []
    with pytest.raises(NotFoundError, match="no weights yet"):
        ledger.head(0)


def test_a_version_exists_once(url):
    ledger = start(url)
    rivals = [record(ledger, 1) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda rival: ledger.write_once(keys.commit(0, 1), rival), rivals))
    assert won.count(True) == 1
    assert Ledger.open(url).heads() == [rivals[won.index(True)], ledger.require_genesis().commit(1)]


def test_a_commit_is_known_to_be_ours_despite_a_lost_reply_and_a_damaged_read(s3_url, s3_relay):
    ledger = start(s3_url)
    s3_relay.inject("lose reply", "PUT", times=1)
    s3_relay.inject("corrupt", "GET", keys.commit(0, 1), times=2)
    assert ledger.write_once(keys.commit(0, 1), record(ledger, 1))


def test_the_head_is_found_at_every_length_and_whatever_the_hint(tmp_path):
    ledger = start(tmp_path)
    for version in range(1, 35):
        write_chain(ledger, tmp_path, version, version)
        assert ledger.head(0).version == version
        for hint in (0, version // 2, version, version + 1):
            assert Ledger(ledger.store).head(0, at_least=hint).version == version


def test_a_cold_start_does_not_read_the_history(tmp_path, monkeypatch):
    ledger = start(tmp_path)
    write_chain(ledger, tmp_path, 1, 1000)
    requests = watch(ledger, monkeypatch)
    assert ledger.head(0).version == 1000
    assert [name for name in requests if name != "exists"] == ["get", "get"]  # the genesis and the head
    assert requests.count("exists") <= 20
    requests.clear()
    assert ledger.head(0).version == 1000
    assert requests == ["exists"]


def test_concurrent_amendments_are_all_kept(url):
    start(url)
    names = [f"learner-{number:02d}" for number in range(18)]

    def pause(share):
        ledger = Ledger.open(url)
        return [name in ledger.record_action(AdminAction(action="pause", name=name), name).paused for name in share]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(pause, [names[start::6] for start in range(6)])) == [[True] * 3] * 6
    ledger = Ledger.open(url)
    assert (ledger.control().paused, ledger.control().position) == (tuple(names), len(names))
    assert sorted(admin_record.author for admin_record in ledger.audit()) == names


def test_the_audit_skips_bookkeeping_and_changes_that_change_nothing(tmp_path):
    ledger = start(tmp_path)
    floors = [AdminAction(action="floor", floors={0: version}) for version in range(1, 5)]
    pause, resume = AdminAction(action="pause", name="a"), AdminAction(action="resume", name="a")
    for admin_action in (floors[0], pause, pause, floors[1], floors[2], resume, floors[3]):
        ledger.record_action(admin_action, "admin")
    assert [admin_record.admin_action for admin_record in Ledger.open(tmp_path).audit()] == [resume, pause]
    assert ledger.control().position == 6


def test_each_claim_of_a_name_gets_its_own_incarnation(url):
    ledger = start(url)
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(ledger.claim, ["a"] * 6)) == [1, 2, 3, 4, 5, 6]
    assert ledger.claim("a.") == 1


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    store = start(tmp_path).store
    store.put(keys.MANIFEST, msgpack.packb({"format": FORMAT + 1}))
    for call in (lambda: Ledger(store), lambda: Ledger.create(store, Settings())):
        with pytest.raises(NewerFormatError, match="upgrade Farflung"):
            call()


@pytest.mark.parametrize(
    "damage",
    [
        lambda ledger: b"",
        lambda ledger: b"<html>",
        lambda ledger: pack(record(ledger, 1))[:-5],
        lambda ledger: pack(record(ledger, 1))[:-1] + b"?",
        lambda ledger: pack(ledger.manifest),
        lambda ledger: pack(record(ledger, 2)),
    ],
    ids=["empty", "foreign", "truncated", "altered", "another kind", "another version"],
)
def test_a_damaged_record_is_named(tmp_path, damage):
    ledger = start(tmp_path)
    ledger.store.put(keys.commit(0, 1), damage(ledger))
    with pytest.raises(CorruptError, match=keys.commit(0, 1)):
        ledger.head(0)


def test_a_payload_damaged_in_transit_is_read_again_a_bounded_number_of_times(s3_url, s3_relay):
    ledger = start(s3_url)
    ref = ledger.put("updates/x", b"payload")
    s3_relay.inject("corrupt", "GET", times=READS - 1)
    assert ledger.get(ref, 100) == b"payload"
    s3_relay.inject("corrupt", "GET")
    with pytest.raises(CorruptError, match="updates/x is damaged"):
        ledger.get(ref, 100)
    assert s3_relay.count("GET", "updates/x") == 2 * READS


def test_a_format_number_damaged_in_transit_is_read_again(tmp_path, monkeypatch):
    ledger = start(tmp_path)
    whole = ledger.store.get(keys.GENESIS, 1 << 20)
    replies = [whole, msgpack.packb(msgpack.unpackb(whole) | {"format": FORMAT + 4})]
    monkeypatch.setattr(ledger.store, "get", lambda key, limit: replies.pop())
    assert ledger.read(keys.GENESIS, Genesis).learner == "a"
