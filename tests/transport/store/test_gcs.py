"""What the store contract leaves out for gs://: its errors."""

import sys

import pytest

from farflung.schema.errors import AccessError, NotFoundError, UnavailableError, UsageError
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import open_store
from support.relay import HttpRelay


@pytest.fixture
def relay(gcs_server, gcs_url, monkeypatch):
    with HttpRelay(gcs_server) as relay:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", relay.endpoint)
        yield relay


def test_a_create_carries_googles_own_condition_and_survives_a_lost_reply(relay, gcs_url):
    relay.inject("lose reply", "POST", times=1)
    assert open_store(gcs_url).create("key", b"ours")
    assert relay.count("POST") == relay.count("POST", "ifGenerationMatch=0") == 2


@pytest.mark.parametrize("fault", [429, 503, "reset", "truncate"])
def test_passing_faults_are_retried_and_lasting_ones_named(relay, gcs_url, fault):
    store = open_store(gcs_url, QUICK)
    relay.inject(fault, "POST", times=1)
    store.put("key", b"whole")
    relay.inject(fault, "GET", "alt=media", times=1)
    assert store.get("key", 5) == b"whole"
    relay.inject(fault)
    for call in (lambda: store.get("key", 5), lambda: store.exists("key"), lambda: store.entries("")):
        with pytest.raises(UnavailableError, match="gs://"):
            call()


def test_a_refusal_is_an_access_error(relay, gcs_url):
    store = open_store(gcs_url)
    relay.inject(403)
    for call in (lambda: store.create("key", b"x"), lambda: store.get("key", 1), lambda: store.delete(["key"])):
        with pytest.raises(AccessError, match="their roles"):
            call()


def test_a_missing_bucket(gcs_url):
    with pytest.raises(NotFoundError, match="create it first"):
        open_store("gs://no-such-bucket/run").entries("")


def test_missing_credentials(monkeypatch, tmp_path):
    """A file that is named and absent ends Google's search before it would ask a metadata service."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(AccessError, match="GOOGLE_APPLICATION_CREDENTIALS"):
        open_store("gs://bucket/run")


def test_a_missing_extra(gcs_url, monkeypatch):
    monkeypatch.delitem(sys.modules, "farflung.transport.store.gcs", raising=False)
    monkeypatch.setitem(sys.modules, "google.cloud.storage", None)
    with pytest.raises(UsageError, match=r"\[gcs\] extra"):
        open_store(gcs_url)
