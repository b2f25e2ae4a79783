"""Keeping a stack's children running."""

import math
from collections.abc import Iterable, Iterator

from farflung_services.local.processes import Child

FIRST_WAIT_S, LONGEST_WAIT_S = 1.0, 30.0
STEADY_S = 60.0
"""A child that has lived this long is started again at once."""


class Restarts:
    """Starts a child again however it ended. One that keeps ending waits twice as long each time."""

    def __init__(self) -> None:
        self._started_at: dict[Child, float] = {}
        self._wait_s: dict[Child, float] = {}
        self._due_at: dict[Child, float] = {}

    def tend(self, children: Iterable[Child], now: float) -> Iterator[str]:
        """Yields what there is to tell."""
        for child in children:
            if child not in self._due_at and (how := child.ending):
                steady = now - self._started_at.get(child, -math.inf) >= STEADY_S
                wait_s = 0.0 if steady else min(LONGEST_WAIT_S, max(FIRST_WAIT_S, 2 * self._wait_s[child]))
                self._wait_s[child], self._due_at[child] = wait_s, now + wait_s
                if steady:
                    yield f"{child.name} {how}, and is started again; see {child.log}"
                else:
                    yield f"{child.name} {how}, and is started again in {wait_s:.0f} s; {child.last_words()}"
            if now >= self._due_at.get(child, math.inf):
                del self._due_at[child]
                self._started_at[child] = now
                child.start()
