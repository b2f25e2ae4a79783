import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright

from farflung_services.admin.access import AccessTokens
from farflung_services.admin.api import create_app
from farflung_services.admin.server import Server
from support.staged import StagedRun, healthy_run

TOKENS = AccessTokens("admin-secret", "viewer-secret")
expect.set_options(timeout=60_000)


@pytest.fixture
def run(tmp_path: Path) -> StagedRun:
    return healthy_run(tmp_path / "store")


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


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        problem = "chromium is not installed; put it on PATH to test the dashboard"
        if os.environ.get("CI"):
            pytest.fail(problem, pytrace=False)
        pytest.skip(f"MISSING SERVER: {problem}")  # the summary of the session repeats these in red
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """Fails the test on a script error, a breach of the content policy, or a request that could leak."""
    faults = []
    with browser.new_context(
        viewport={"width": 1360, "height": 900}, ignore_https_errors=True, has_touch=True
    ) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        urls = []
        page.on("request", lambda request: urls.append(request.url.partition("#")[0]))
        yield page
    assert (
        faults
        + [url for url in urls if not url.startswith(("http://127.0.0.1:", "https://127.0.0.1:")) or "secret" in url]
        == []
    )
