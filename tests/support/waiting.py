"""Waiting for a condition, which is how a test avoids both sleeps and timing targets."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

T = TypeVar("T")

_POLL_S = 0.02
_LONGEST_REST_S = 0.25


def wait_until(condition: Callable[[], T | None], what: str = "", timeout_s: float = 60, rest: float = 0) -> T:
    """The condition's first truthy value.

    Between looks it sleeps for `rest` times as long as the last one took, up to a limit. That keeps a costly condition
    from taking the CPU of the processes that it waits for.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_s
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        if (now := time.monotonic()) > deadline:
            raise AssertionError(f"waited {timeout_s:g} s for {what or 'a condition'}")
        time.sleep(max(_POLL_S, min(rest * (now - began), _LONGEST_REST_S)))


wait_gently = partial(wait_until, rest=3)
"""For a condition that only looks, and is costly, such as reading the status."""
