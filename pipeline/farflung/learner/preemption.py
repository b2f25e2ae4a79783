"""Noticing SIGTERM without taking it from the script."""

import os
import signal
import threading
from types import FrameType
from typing import Any


class Preemption:
    def __init__(self) -> None:
        self.noticed = False
        self._pid = os.getpid()
        self._previous: Any = None
        self._handling = False
        self.watch()

    def watch(self) -> None:
        """Get in front of the present handler, which the script may have installed since we last looked."""
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) != self._handle:
            self._previous = signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker inherited this, and is meant to die
            self.close()
            signal.raise_signal(number)
            return
        self.noticed = True
        if callable(self._previous) and not self._handling:  # the script's handler may in turn call ours
            self._handling = True
            try:
                self._previous(number, frame)
            finally:
                self._handling = False

    def close(self) -> None:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
