"""Fixtures for every test: a clean environment, and real servers."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

import pytest
from hypothesis import HealthCheck, settings

from support.relay import HttpRelay
from support.servers import MinioServer, MissingServerError, RedisServer, Server, embedded_bus

S = TypeVar("S", bound=Server)

SLOW = (
    # They train, or simulate many runs.
    "tests/quality/",
    "tests/recipes/test_training.py",
    "tests/simulation/",
    "tests/simulator/test_command.py",
    # They start many processes, or make many requests.
    "tests/admin/test_specification.py",
    "tests/cli/test_bad_input.py",
    "tests/integrations/auto/",
    "tests/integrations/test_whole_run.py",
    "tests/learner/signals/",
    "tests/trackers/",
    "tests/local/test_demo.py",
    "tests/local/test_installed.py",
    "tests/local/test_lifetime.py",
    # They need a browser, or what `make tools` installs.
    "tests/admin/test_dashboard",
    "tests/deploy/",
)
"""What `make check` leaves out beside the tests that need a server, by the start of a test's id."""

LONGEST = (
    "tests/launch/test_local.py",
    "tests/launch/test_skypilot.py",
    "tests/launch/test_slurm.py",
    "tests/local/test_demo.py",
    "tests/synchronizer/test_housekeeping.py",
    "tests/deploy/test_compose.py",
    "tests/faults/test_processes.py",
)
"""These start first. Near the end, one of them would keep a single worker busy while the other cores stood idle."""

_MISSING = "MISSING SERVER: "
_STARTUP = str(Path(__file__).parent / "support" / "startup")
_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
    # Nothing may report on itself, or look for its service.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}

settings.register_profile(
    "farflung", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("farflung")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--embedded-bus", action="store_true", help="share fakeredis, if redis-server is not on PATH")


def pytest_configure() -> None:
    """OpenMP and MKL read their thread counts when collection loads torch, which is before any fixture.

    `torch.set_num_threads` alone lets some new threads use every core, and on busy cores that is several times slower.
    """
    os.environ.update(_ENVIRONMENT)
    if not os.path.exists("/dev/nvidiactl"):
        os.environ["TRITON_INTERPRET"] = "1"
    if sys.modules.get("triton", True) is None:  # a worker has run support/startup
        del sys.modules["triton"]
    gc.set_threshold(50_000)


def pytest_collection_finish() -> None:
    gc.freeze()  # or every full collection would walk all the libraries that the tests import


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by these markers
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    for item in items:
        if any(name.endswith("_server") for name in item.fixturenames):
            item.add_marker("server")
        if item.nodeid.startswith(SLOW):
            item.add_marker("slow")
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


@pytest.fixture(autouse=True)
def _only_marked_tests_start_servers(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Collection cannot see a server that a test starts by itself, and `make check` must not come to need one."""

    def refuse(server: Server) -> None:
        pytest.fail(f"this test starts {server.program}, so give it @pytest.mark.server")

    if not request.node.get_closest_marker("server"):
        monkeypatch.setattr(Server, "_find", refuse)


def _clean(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.startswith(("FARFLUNG_", "AWS_", "AZURE_"))]:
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
def _clean_environment(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> None:
    _clean(monkeypatch)
    monkeypatch.setenv("FARFLUNG_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


def _installed(kind: type[S]) -> S:
    try:
        return kind()
    except MissingServerError as error:
        problem = str(error)
    if os.environ.get("CI"):
        pytest.fail(problem, pytrace=False)
    pytest.skip(_MISSING + problem)


@pytest.fixture(scope="session")
def redis_server(pytestconfig: pytest.Config) -> Iterator[RedisServer]:
    """Shared. A test that kills Redis asks for `own_redis_server`."""
    with embedded_bus() if pytestconfig.getoption("embedded_bus") else _installed(RedisServer) as server:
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
def device_kernels(monkeypatch):
    """Without a GPU they run in Triton's interpreter, which takes about as long for a large tile as for a small one."""
    pytest.importorskip("triton")
    from farflung.numerics import device_kernels

    if os.environ.get("TRITON_INTERPRET") == "1":
        monkeypatch.setattr(device_kernels, "TILE", 1 << 15)
    return device_kernels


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
