"""Downloads of contributions, scheduled so that one learner's, if they hang, hold up nobody else's."""

import threading
from collections.abc import Callable
from functools import partial

from farflung.protocol.coordinator.events import ContributionChecked, Fetch
from farflung.transport.runtime import Jobs, Runtime

SUSPECT_THREADS = 2


class Fetcher:
    """One at a time for each learner, which keeps up, since a synchronizer is nearer to the store than they are."""

    def __init__(self, runtime: Runtime, threads: int, failed: Callable[[Exception], None]) -> None:
        self._lock = threading.Lock()
        self._queues: dict[str, dict[int, Callable[[], ContributionChecked]]] = {}
        """A learner is in here while one of its fetches is under way. A fragment's newer one replaces its older."""
        self._suspects: set[str] = set()
        """Learners whose last contribution could not be read. However many they are, they share a few threads."""
        self._jobs = Jobs(runtime, "fetch", threads, failed)
        self._suspect_jobs = Jobs(runtime, "refetch", SUSPECT_THREADS, failed)

    def submit(self, fetch: Fetch, check: Callable[[], ContributionChecked]) -> None:
        with self._lock:
            idle = fetch.learner not in self._queues
            self._queues.setdefault(fetch.learner, {})[fetch.fragment] = check
            if idle:
                self._start(fetch.learner)

    def _start(self, learner: str) -> None:
        (self._suspect_jobs if learner in self._suspects else self._jobs).submit(partial(self._serve, learner))

    def _serve(self, learner: str) -> None:
        with self._lock:
            queue = self._queues[learner]
            check = queue.pop(next(iter(queue)))
        try:
            checked = check()
            if checked.unreadable:
                self._suspects.add(learner)
            elif checked.norm is not None:
                self._suspects.discard(learner)
        finally:
            with self._lock:
                if queue:
                    self._start(learner)
                else:
                    del self._queues[learner]

    def stop(self, wait_s: float) -> None:
        self._jobs.stop(wait_s)
        self._suspect_jobs.stop()
