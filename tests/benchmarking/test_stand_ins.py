"""The benchmarks that play learners by hand, at their smallest, so that a change to the protocol cannot strand them."""

import os
from unittest import mock

import pytest
from benchmarks import crowd, status_latency

pytestmark = pytest.mark.slow


def test_every_client_of_the_crowd_is_merged(redis_server, minio_server, monkeypatch):
    monkeypatch.setattr(crowd, "WIDTH", 64)
    monkeypatch.setattr(crowd, "ROUNDS", 1)
    with mock.patch.dict(os.environ):
        merged, *_ = crowd.measure(3)
    assert merged == 3


def test_the_admin_service_reads_the_staged_run(redis_url, tmp_path):
    names = ["a", "b"]
    run = status_latency.stage(str(tmp_path), redis_url, names, fragments=2, commits=4)
    assert len(status_latency.measure(run, redis_url, names, requests=5)) == 6
    assert [head.version for head in run.heads] == [3, 3]
