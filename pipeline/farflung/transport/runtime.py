"""Time, randomness and threads, behind one object so that a simulation can replace them."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from farflung.transport.machine import usable_cores

log = logging.getLogger(__name__)

IDLE_S = 1.0
"""How long a worker with nothing to do sleeps, unless it is woken."""


class Worker(Protocol):
    def wake(self) -> None: ...

    def stop(self, wait_s: float = 0.0) -> None: ...


class Event(Protocol):
    def set(self) -> None: ...

    def clear(self) -> None: ...

    def wait(self, timeout: float) -> bool: ...


@dataclass(frozen=True)
class Timing:
    """How often processes do their periodic work. A simulation does it less often, since idle turns are its cost."""

    tick_s: float = 0.025
    """Between a synchronizer's decisions, when nothing arrives."""
    renew_s: float = 0.3
    """Between two renewals of its lease."""
    poll_s: float = 1.0
    """Between two looks at the store, for what the bus may have lost."""
    listen_s: float = 0.5
    """The longest wait for a message."""
    beats_per_interval: int = 16
    longest_beat_s: float = 0.5
    post_s: float = 1.0
    """Between two heartbeats that a learner also leaves on the board."""
    bucket_s: float = 0.2
    """Between two writes of a mailbox in the bucket, and between two looks at the others."""
    idle_s: float = IDLE_S
    """The sleep of a worker that is woken whenever it has work. In a simulation it is infinite."""


class Runtime:
    now = staticmethod(time.monotonic)
    timing = Timing()
    cores = usable_cores()

    def wall(self) -> float:
        """Unix seconds, for people to read. Nothing is decided by it."""
        return time.time()

    def nonce(self) -> str:
        return secrets.token_hex(8)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def event(self) -> Event:
        return threading.Event()

    def spawn(self, name: str, turn: Callable[[], float], threads: int = 1) -> Worker:
        """Call `turn` again and again in the background. It returns the seconds until its next call."""
        return _Threads(name, turn, threads)


class _Threads:
    """Daemon threads, so that a store that hangs cannot keep a process from exiting."""

    def __init__(self, name: str, turn: Callable[[], float], threads: int) -> None:
        self._turn = turn
        self._woken = threading.Condition()
        self._wakes = 0
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._run, name=f"farflung-{name}", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def _run(self) -> None:
        while not self._stopped:
            wakes = self._wakes
            try:
                delay_s = self._turn()
            except Exception:
                log.exception("unexpected error in %s", threading.current_thread().name)
                delay_s = IDLE_S
            with self._woken:
                if delay_s > 0 and wakes == self._wakes and not self._stopped:
                    self._woken.wait(delay_s)

    def wake(self) -> None:
        with self._woken:
            self._wakes += 1
            self._woken.notify()

    def stop(self, wait_s: float = 0.0) -> None:
        with self._woken:
            self._stopped = True
            self._woken.notify_all()
        deadline = time.monotonic() + wait_s
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))


class Jobs:
    """A queue of calls, served by a worker. Its users bound how many they submit."""

    def __init__(self, runtime: Runtime, name: str, threads: int, on_error: Callable[[Exception], None]) -> None:
        self._queue: deque[Callable[[], object]] = deque()
        self._on_error, self._idle_s = on_error, runtime.timing.idle_s
        self._worker = runtime.spawn(name, self._turn, threads)

    def submit(self, job: Callable[[], object]) -> None:
        self._queue.append(job)
        self._worker.wake()

    def _turn(self) -> float:
        try:
            job = self._queue.popleft()
        except IndexError:
            return self._idle_s
        try:
            job()
        except Exception as error:
            self._on_error(error)
        return 0.0

    def wake(self) -> None:
        self._worker.wake()

    def stop(self, wait_s: float = 0.0) -> None:
        self._queue.clear()
        self._worker.stop(wait_s)


def stop_all(workers: Iterable[Worker], runtime: Runtime, wait_s: float) -> None:
    """They share one wait."""
    workers, deadline = list(workers), runtime.now() + wait_s
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.stop(max(0.0, deadline - runtime.now()))


class Outage:
    """Logs once when something stops working, and once when it works again."""

    def __init__(self, logger: logging.Logger, what: str, meanwhile: str) -> None:
        self._log, self._what, self._meanwhile = logger, what, meanwhile
        self.problem = ""

    def failed(self, error: object) -> None:
        if not self.problem:
            self._log.warning("%s. %s", error, self._meanwhile)
        self.problem = str(error)

    def worked(self) -> None:
        if self.problem:
            self.problem = ""
            self._log.warning("%s is back", self._what)
