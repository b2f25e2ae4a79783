from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest

from admin.staged import StagedRun
from farflung_services.admin.access import Tokens
from farflung_services.admin.api import create_app
from farflung_services.admin.server import Server

TOKENS = Tokens("admin-secret", "viewer-secret")


@pytest.fixture
def run(tmp_path: Path) -> StagedRun:
    """Healthy: two learners, a quorum of two, and one commit on each of two fragments."""
    run = StagedRun(tmp_path / "store", quorum=2, total_tokens=516_000)
    run.join("eu-1", "us-2", region="somewhere")
    for fragment in range(2):
        run.commit(fragment, ["eu-1", "us-2"])
    return run


@pytest.fixture
def serve() -> Iterator[Callable[[StagedRun], httpx.Client]]:
    """Starts one more replica of the admin service, and returns a client that holds the admin token."""
    with ExitStack() as stack:

        def start(run: StagedRun) -> httpx.Client:
            observer = stack.enter_context(closing(run.observer()))
            server = stack.enter_context(Server(create_app(observer, TOKENS), "127.0.0.1", 0))
            headers = {"Authorization": f"Bearer {TOKENS.admin}"}
            return stack.enter_context(httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False))

        yield start


@pytest.fixture
def api(run: StagedRun, serve: Callable[[StagedRun], httpx.Client]) -> httpx.Client:
    return serve(run)
