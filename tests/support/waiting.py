"""Waiting for a condition, which is how a test avoids both sleeps and timing targets."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_POLL_S = 0.02


def wait_until(condition: Callable[[], T | None], what: str = "", timeout_s: float = 60) -> T:
    """The condition's first truthy value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout_s:g} s for {what or 'a condition'}")
        time.sleep(_POLL_S)
    return value
