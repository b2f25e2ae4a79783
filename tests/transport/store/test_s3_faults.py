"""The S3 store against real MinIO behind a bad network: retries are bounded, and nothing is half applied."""

import random

import pytest

from farflung.schema.errors import AccessError, UnavailableError
from farflung.transport.store.interface import Patience
from farflung.transport.store.s3 import PART_BYTES
from farflung.transport.urls import open_store

ATTEMPTS = 3
LARGE = random.Random(0).randbytes(2 * PART_BYTES + 100)
OPERATIONS = {
    "get": lambda store: store.get("old", 10) == b"old",
    "put": lambda store: store.put("new", b"new") is None,
    "create": lambda store: store.create("new", b"new"),
    "exists": lambda store: store.exists("old"),
    "entries": lambda store: [entry.key for entry in store.entries("")] == ["old"],
    "delete": lambda store: store.delete(["old"]) is None,
}


@pytest.fixture
def store(s3_url, s3_relay):
    store = open_store(s3_url, Patience(attempts=ATTEMPTS, retry_for_s=600))
    store._runtime.sleep = lambda seconds: None
    store.put("old", b"old")
    s3_relay.requests.clear()
    return store


def open_uploads(minio_server, s3_url):
    prefix = s3_url.split("/", 3)[3] + "/"
    uploads = minio_server.client().list_multipart_uploads(Bucket=minio_server.bucket).get("Uploads", [])
    return [upload["Key"].removeprefix(prefix) for upload in uploads if upload["Key"].startswith(prefix)]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_passing_fault_is_ridden_out(store, s3_relay, operation):
    s3_relay.inject(503, times=1)
    s3_relay.inject("reset", times=1)
    assert OPERATIONS[operation](store)
    assert s3_relay.count() == ATTEMPTS


@pytest.mark.parametrize("fault", [503, 409, "reset"])
def test_a_lasting_fault_ends_after_the_allowed_attempts_and_changes_nothing(store, s3_relay, fault):
    s3_relay.inject(fault)
    for operation in OPERATIONS.values():
        s3_relay.requests.clear()
        with pytest.raises(UnavailableError, match="the store s3://"):
            operation(store)
        assert s3_relay.count() == ATTEMPTS
    s3_relay.heal()
    assert OPERATIONS["entries"](store)


def test_a_store_that_hangs_times_out_and_is_not_tried_past_the_deadline(s3_url, s3_relay):
    s3_relay.inject("hang")
    with pytest.raises(UnavailableError, match="ReadTimeout"):
        open_store(s3_url, Patience(attempts=50, retry_for_s=0.1, read_s=0.2)).get("key", 10)
    assert s3_relay.count() <= 2


def test_a_refusal_is_not_retried(store, s3_relay):
    s3_relay.inject(403)
    with pytest.raises(AccessError, match="permissions"):
        store.put("new", b"new")
    assert s3_relay.count() == 1


def test_a_create_that_meets_a_concurrent_write_tries_again(store, s3_relay):
    s3_relay.inject(409, "PUT", times=2)
    assert store.create("new", b"new")
    assert store.get("new", 3) == b"new"


def test_a_lost_reply_neither_hides_a_win_nor_invents_one(store, s3_relay):
    for key, won in (("new", True), ("old", False)):
        s3_relay.inject("lose reply", "PUT", times=1)
        assert store.create(key, b"our") is won
        assert s3_relay.count("PUT", key) == 2


def test_a_create_that_cannot_read_back_reports_an_unknown_outcome_in_bounded_requests(store, s3_relay):
    s3_relay.inject("lose reply", "PUT", times=1)
    s3_relay.inject(503, "GET")
    with pytest.raises(UnavailableError):
        store.create("new", b"new")
    assert s3_relay.count() <= 2 * ATTEMPTS


def test_a_body_that_breaks_off_is_read_again_and_never_returned(store, s3_relay):
    s3_relay.inject("truncate", "GET", times=1)
    assert store.get("old", 10) == b"old"
    s3_relay.inject("truncate", "GET")
    with pytest.raises(UnavailableError):
        store.get("old", 10)


@pytest.mark.parametrize("fault", ["truncate", "corrupt"])
def test_a_damaged_listing_is_asked_for_again(store, s3_relay, fault):
    s3_relay.inject(fault, "GET", "list-type", times=1)
    assert OPERATIONS["entries"](store)


def test_a_small_object_takes_one_request_each_way(store, s3_relay):
    store.put("new", b"new")
    store.get("new", 3)
    assert [request.method for request in s3_relay.requests] == ["PUT", "GET"]
    assert not {"expect", "x-amz-trailer", "x-amz-sdk-checksum-algorithm"} & set(s3_relay.requests[0].headers)


def test_only_the_failed_part_of_a_large_object_travels_again(store, s3_relay):
    s3_relay.inject("lose reply", "PUT", "partNumber=2", times=1)
    store.put("large", LARGE)
    assert [s3_relay.count("PUT", f"partNumber={number}") for number in (1, 2, 3)] == [1, 2, 1]
    s3_relay.inject("truncate", "GET", times=1, when=lambda request: f"={PART_BYTES}-" in request.headers["range"])
    assert store.get("large", len(LARGE)) == LARGE
    assert s3_relay.count("GET") == 4


def test_a_large_upload_survives_a_lost_reply_to_its_completion(store, s3_relay):
    s3_relay.inject("lose reply", "POST", "uploadId", times=1)
    store.put("large", LARGE)
    assert store.get("large", len(LARGE)) == LARGE


def test_a_failed_large_upload_leaves_the_old_object_and_no_parts(store, s3_relay, minio_server, s3_url):
    s3_relay.inject(503, "PUT", "partNumber=3")
    with pytest.raises(UnavailableError):
        store.put("old", LARGE)
    assert s3_relay.count("PUT", "partNumber=3") <= ATTEMPTS**2
    assert store.get("old", 10) == b"old"
    assert open_uploads(minio_server, s3_url) == []


def test_a_large_object_that_is_replaced_during_a_download_is_never_mixed(store, s3_relay, minio_server, s3_url):
    store.put("large", bytes(PART_BYTES + 1))
    replacement = LARGE[: PART_BYTES + 1]
    pending = [{"Bucket": minio_server.bucket, "Key": s3_url.split("/", 3)[3] + "/large", "Body": replacement}]

    def replace_before_the_second_part(request):
        if "if-match" in request.headers and pending:
            minio_server.client().put_object(**pending.pop())
        return False

    s3_relay.inject("reset", when=replace_before_the_second_part)
    assert store.get("large", len(LARGE)) == replacement


def test_a_sweep_aborts_this_runs_old_uploads_only(store, minio_server, s3_url):
    for url in (s3_url, s3_url + "2"):
        minio_server.client().create_multipart_upload(Bucket=minio_server.bucket, Key=url.split("/", 3)[3] + "/a/b")
    store.sweep(older_than_s=3600)
    assert open_uploads(minio_server, s3_url) == ["a/b"]
    store.sweep(older_than_s=-60)
    assert open_uploads(minio_server, s3_url) == []
    assert open_uploads(minio_server, s3_url + "2") == ["a/b"]


def test_a_store_that_refuses_batch_deletes_gets_single_ones(store, s3_relay):
    store.put("new", b"new")
    s3_relay.inject(501, "POST", "delete")
    store.delete(["old", "new"])
    assert store.entries("") == []


@pytest.mark.parametrize("fault", ["ignore condition", 501])
def test_the_probe_catches_a_store_without_create_only_writes(store, s3_relay, fault):
    s3_relay.inject(fault, "PUT", when=lambda request: "if-none-match" in request.headers)
    assert not store.honours_create_only("probe")
    assert not store.exists("probe")


def test_a_damaged_read_does_not_condemn_a_sound_store(store, s3_relay):
    s3_relay.inject("corrupt", "GET", times=2)
    assert store.honours_create_only("probe")
