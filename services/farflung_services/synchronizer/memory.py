"""How much of the fragments' state a synchronizer keeps in memory. The rest spills to disk."""

import logging
import threading
from weakref import WeakKeyDictionary

from farflung.numerics.outer import OuterState
from farflung.transport.machine import usable_memory

log = logging.getLogger(__name__)

SHARE_FOR_STATE = 0.7
"""The rest is for the rounds in flight."""


class Memory:
    def __init__(self, total_bytes: float | None = None) -> None:
        self._limit = SHARE_FOR_STATE * (usable_memory() if total_bytes is None else total_bytes)
        self._resident: WeakKeyDictionary[OuterState, int] = WeakKeyDictionary()
        self._lock, self._said = threading.Lock(), False

    def admit(self, state: OuterState) -> None:
        """Raises `OSError` if there is no room on the disk either."""
        with self._lock:
            if sum(self._resident.values()) + state.nbytes <= self._limit:
                self._resident[state] = state.nbytes
                return
            if not self._said:
                text = "the fragments need over %.1f GB, so the rest go to files in TMPDIR, and their rounds are slower"
                log.warning(text, self._limit / 1e9)
            self._said = True
        state.spill()
