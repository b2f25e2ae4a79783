"""Copies of the fragments that this synchronizer would inherit, kept up with their owners' commits."""

import logging
import threading
from collections.abc import Callable, Collection

from farflung.schema.errors import FarflungError, UnavailableError
from farflung.transport.runtime import Runtime
from farflung_services.synchronizer.fragment import OwnedFragment

log = logging.getLogger(__name__)

THREADS = 2
LONGEST_REST_S = 60.0

Refresh = Callable[[int, OwnedFragment | None], OwnedFragment]


class Standby:
    """It only reads, and its failures are nobody's problem: a fragment without a copy is loaded at the takeover."""

    def __init__(self, runtime: Runtime, refresh: Refresh) -> None:
        self._runtime, self._refresh = runtime, refresh
        self._lock = threading.Lock()
        self._copies: dict[int, OwnedFragment] = {}
        self._due: dict[int, float] = {}
        """When to look at each followed fragment next."""
        self._busy: set[int] = set()
        self._failures: dict[int, int] = {}
        self._worker = runtime.spawn("follow", self._turn, THREADS)

    def follow(self, fragments: Collection[int], inherited: Collection[int]) -> None:
        """Copies of the `inherited` wait untouched for `take`, and those of no other fragment are kept."""
        with self._lock:
            fresh = any(index not in self._due for index in fragments)
            self._due = {index: self._due.get(index, self._runtime.now()) for index in fragments}
            self._copies = {i: copy for i, copy in self._copies.items() if i in fragments or i in inherited}
        if fresh:
            self._worker.wake()

    def following(self) -> tuple[int, ...]:
        with self._lock:
            return tuple(sorted(index for index, copy in self._copies.items() if copy.loaded))

    def committed(self, index: int) -> None:
        with self._lock:
            if index not in self._due or index in self._failures:
                return
            self._due[index] = self._runtime.now()
        self._worker.wake()

    def keep(self, released: OwnedFragment) -> None:
        with self._lock:
            self._copies[released.index] = released

    def busy(self, index: int) -> bool:
        """Whether its copy is being worked on. Waiting for that is quicker than starting again."""
        with self._lock:
            return index in self._busy

    def take(self, index: int) -> OwnedFragment | None:
        with self._lock:
            return self._copies.pop(index, None)

    def _turn(self) -> float:
        now, poll_s = self._runtime.now(), self._runtime.timing.poll_s
        with self._lock:
            idle = ((at, index) for index, at in self._due.items() if index not in self._busy)
            at, index = min(idle, default=(now + poll_s, 0))
            if at > now:
                return at - now
            self._busy.add(index)
            self._due[index] = now + poll_s  # in case Redis loses the news
            copy = self._copies.get(index)
        try:
            kept, copy = copy, None
            copy = self._refresh(index, kept)
            self._failures.pop(index, None)
        except (FarflungError, OSError) as error:
            self._failed(index, error)
            if isinstance(error, UnavailableError):  # a round is read in full before it changes anything
                copy = kept
        finally:
            with self._lock:
                self._busy.discard(index)
                self._copies.pop(index, None)
                if copy is not None:
                    self._copies[index] = copy
        return 0.0

    def _failed(self, index: int, error: Exception) -> None:
        """Each try may download the fragment, so one that is refused is tried ever more slowly. An outage is not."""
        if isinstance(error, UnavailableError):
            return
        with self._lock:
            count = self._failures[index] = self._failures.get(index, 0) + 1
            if index in self._due:
                self._due[index] = self._runtime.now() + min(LONGEST_REST_S, 2.0 ** min(count, 8))
        if count == 1:
            log.warning("cannot follow fragment %d, so taking it over will be slower: %s. Trying again", index, error)

    def stop(self) -> None:
        self._worker.stop()
