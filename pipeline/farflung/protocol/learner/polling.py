"""When a learner looks at the store for what the bus may have lost.

Seldom, while healthy synchronizers say what they find there of every fragment. At every chance otherwise.
"""

import math

from farflung.schema.messages import Seen

QUIET_S = 25.0
FRESH_S = 1.5


class Polling:
    def __init__(self, fragments: int) -> None:
        self._told_at = [-math.inf] * fragments
        self._polled_at = -math.inf
        self.wanted = True
        """Whether something is known to have changed in the store."""

    def hear(self, seen: Seen, now: float) -> None:
        for index, _ in seen.versions:
            if index < len(self._told_at):
                self._told_at[index] = now

    def begin(self, troubled: bool, now: float) -> bool:
        """Whether to poll now."""
        covered = now - min(self._told_at, default=-math.inf) < FRESH_S
        if covered and not (troubled or self.wanted) and now - self._polled_at < QUIET_S:
            return False
        self._polled_at, self.wanted = now, False
        return True
