"""Which settings of a bucket keep what is deleted."""

import pytest

from farflung.transport.store.retention import gcs_retention, s3_retention
from farflung.transport.urls import open_store

PREFIX = "runs/first/"


@pytest.mark.parametrize(
    ("change", "frees"),
    [
        ({}, True),
        ({"Filter": {"Prefix": "runs/"}}, True),
        ({"Filter": {"And": {"Prefix": PREFIX, "ObjectSizeGreaterThan": 0}}}, True),
        ({"Filter": {"Prefix": PREFIX + "probes/"}}, False),
        ({"Prefix": "other/"}, False),
        ({"Filter": {"Tag": {"Key": "a", "Value": "b"}}}, False),
        ({"Filter": {"And": {"Prefix": PREFIX, "ObjectSizeLessThan": 100}}}, False),
        ({"Status": "Disabled"}, False),
        ({"NoncurrentVersionExpiration": {}}, False),
        ({"NoncurrentVersionExpiration": {"NoncurrentDays": 1, "NewerNoncurrentVersions": 1}}, False),
    ],
)
def test_an_s3_rule_must_cover_every_deleted_payload(change, frees):
    rule = {"Status": "Enabled", "NoncurrentVersionExpiration": {"NoncurrentDays": 1}} | change
    assert (s3_retention([rule], PREFIX) == []) == frees


@pytest.mark.parametrize(
    ("action", "condition", "frees"),
    [
        ("Delete", {"daysSinceNoncurrentTime": 1}, True),
        ("Delete", {"isLive": False, "age": 1, "matchesPrefix": ["other/", "runs/"]}, True),
        ("Delete", {"isLive": False, "matchesPrefix": ["other/"]}, False),
        ("Delete", {"isLive": False, "numNewerVersions": 2}, False),
        ("Delete", {"isLive": True, "age": 1}, False),
        ("SetStorageClass", {"isLive": False}, False),
    ],
)
def test_a_gcs_rule_must_cover_every_deleted_payload(action, condition, frees):
    rules = [{"action": {"type": action}, "condition": condition}]
    assert (gcs_retention({"versioning": {"enabled": True}, "lifecycle": {"rule": rules}}, PREFIX) == []) == frees


@pytest.mark.parametrize(("seconds", "causes"), [("604800", ["soft delete keeps objects for 7 days"]), ("0", [])])
def test_soft_delete(seconds, causes):
    found = gcs_retention({"softDeletePolicy": {"retentionDurationSeconds": seconds}}, PREFIX)
    assert [setting.cause for setting in found] == causes


def test_a_gcs_bucket_is_asked_for_its_versioning(gcs_url):
    store = open_store(gcs_url)
    assert store.retention() == []
    bucket = store._bucket.client.bucket("versioned")
    bucket.versioning_enabled = True
    store._bucket.client.create_bucket(bucket, project="test")
    (found,) = open_store("gs://versioned/run").retention()
    assert "versioning is on" in found.cause
