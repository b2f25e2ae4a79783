"""Programs that only some tests need. A missing one skips them loudly, and fails them in CI."""

import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import pytest

from support.servers import MissingServerError, find_program

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]


def installed(find: Callable[[], T]) -> T:
    try:
        return find()
    except MissingServerError as error:
        problem = str(error)
    if os.environ.get("CI"):
        pytest.fail(problem, pytrace=False)
    pytest.skip(f"MISSING SERVER: {problem}")  # the summary looks for these words


def tool(name: str) -> str:
    return installed(lambda: find_program(name))


def output(*command: object, cwd: Path = ROOT, env: Mapping[str, str] | None = None) -> str:
    """What a command prints. It must succeed."""
    __tracebackhide__ = True
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | dict(env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
