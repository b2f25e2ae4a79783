"""How long a joining learner waits for new snapshots, which spare it all the updates since the last ones."""

import math

SMALLEST_FRAGMENT = 1 << 16
"""In values. The updates of a smaller one come sooner than a snapshot of it would."""
SILENT_S = 3.0
LEAST_WAIT_S = 10.0
SNAPSHOT_VALUES_PER_S = 2.5e6
"""For a synchronizer to store a snapshot, at worst."""


class SnapshotPatience:
    """It lasts while a synchronizer is heard and the snapshots keep coming. Once over, it is over for all fragments."""

    def __init__(self, fragment_values: float, now: float) -> None:
        self._wait_s = LEAST_WAIT_S + fragment_values / SNAPSHOT_VALUES_PER_S
        self._until = math.inf if fragment_values >= SMALLEST_FRAGMENT else -math.inf
        self.synchronizer_heard_at = now

    def lasts(self, now: float) -> bool:
        return now < min(self._until, self.synchronizer_heard_at + SILENT_S)

    def asked(self, now: float) -> None:
        self._until = min(self._until, now + self._wait_s)

    def answered(self, now: float) -> None:
        if now < self._until < math.inf:
            self._until = now + self._wait_s
