"""Fixtures for every test: a clean environment, and real servers."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import TypeVar

import pytest
from hypothesis import HealthCheck, settings

from support.relay import HttpRelay
from support.servers import MinioServer, MissingServerError, RedisServer, Server

S = TypeVar("S", bound=Server)

_MISSING = "MISSING SERVER: "
_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}

settings.register_profile(
    "farflung", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("farflung")


def _clean(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.startswith(("FARFLUNG_", "AWS_"))]:
        monkeypatch.delenv(name)
    for name, value in _ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _clean_session() -> Iterator[None]:
    """Fixtures of a wider scope are set up before `_clean_environment`, and need the same protection."""
    # A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as monkeypatch:
        _clean(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch: pytest.MonkeyPatch) -> None:
    _clean(monkeypatch)


def _installed(kind: type[S]) -> S:
    try:
        return kind()
    except MissingServerError as error:
        problem = str(error)
    if os.environ.get("CI"):
        pytest.fail(problem, pytrace=False)
    pytest.skip(_MISSING + problem)


@pytest.fixture(scope="session")
def redis_server() -> Iterator[RedisServer]:
    """Shared. A test that kills Redis asks for `own_redis_server`."""
    with _installed(RedisServer) as server:
        yield server


@pytest.fixture
def own_redis_server() -> Iterator[RedisServer]:
    with _installed(RedisServer) as server:
        yield server


@pytest.fixture(scope="session")
def minio_server() -> Iterator[MinioServer]:
    with _installed(MinioServer) as server:
        yield server


@pytest.fixture
def redis_url(redis_server: RedisServer) -> str:
    return redis_server.url


@pytest.fixture
def s3_url(minio_server: MinioServer, monkeypatch: pytest.MonkeyPatch) -> str:
    """An empty prefix, with the variables that reach it set for this process and its children."""
    for name, value in minio_server.env.items():
        monkeypatch.setenv(name, value)
    return minio_server.new_store_url()


@pytest.fixture
def s3_relay(minio_server: MinioServer, s3_url: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[HttpRelay]:
    """Stores opened from now on reach MinIO through this relay."""
    with HttpRelay(minio_server) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
        yield relay


@pytest.fixture
def make_cluster(tmp_path):
    from support.cluster import Cluster

    with ExitStack() as stack:
        yield lambda store, redis: stack.enter_context(closing(Cluster(store, redis, tmp_path)))


@pytest.fixture
def cluster(redis_url, tmp_path, make_cluster):
    """A run in a directory, on real Redis."""
    return make_cluster(tmp_path / "run", redis_url)


@pytest.fixture
def s3_cluster(s3_url, redis_url, make_cluster):
    return make_cluster(s3_url, redis_url)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reasons = [str(report.longrepr[2]) for report in terminalreporter.stats.get("skipped", ())]
    missing = [reason.partition(_MISSING)[2] for reason in reasons if _MISSING in reason]
    if missing:
        terminalreporter.section(f"{len(missing)} TESTS DID NOT RUN: A SERVER IS MISSING", "!", red=True, bold=True)
        for problem in sorted(set(missing)):
            terminalreporter.line(problem, red=True)
