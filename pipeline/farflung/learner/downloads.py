"""Keeping each lane's replica at the newest version."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from farflung.core import keys
from farflung.core.errors import CorruptError
from farflung.core.records import Commit
from farflung.learner.accounts import Accounts
from farflung.learner.lane import Lane
from farflung.ledger import versions
from farflung.ledger.ledger import Ledger
from farflung.numerics import changes
from farflung.transport.runtime import Jobs
from farflung.transport.store import MissingError

THREADS = 4
FAR_BEHIND = 24
"""Beyond this many versions, a snapshot and the updates after it are the smaller download."""


@dataclass
class _Want:
    version: int = 0
    asked: int = 0
    answered: int = 0
    busy: bool = False


class Downloads:
    def __init__(
        self,
        ledger: Ledger,
        accounts: Accounts,
        pinned: bool,
        done: Callable[[Lane], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self._ledger, self._accounts, self._done = ledger, accounts, done
        self._wants: dict[int, _Want] = {}
        self._lock = threading.Lock()
        self._pinned = pinned
        self._jobs = Jobs(ledger.runtime, "download", THREADS, failed)

    def want(self, lane: Lane, version: int) -> None:
        """A message says that this version exists."""
        with self._lock:
            want = self._wants.setdefault(lane.index, _Want())
            want.version = max(want.version, version)
            self._start(lane, want)

    def refresh(self, lane: Lane) -> Callable[[], bool]:
        """Ask the store for the newest version. The returned call says whether the lane has got that yet."""
        with self._lock:
            want = self._wants.setdefault(lane.index, _Want())
            want.asked = asked = want.asked + 1
            self._start(lane, want)
        return lambda: want.answered >= asked

    def _start(self, lane: Lane, want: _Want) -> None:
        if not want.busy and (want.version > lane.commit.version or want.asked > want.answered):
            want.busy = True
            self._jobs.submit(partial(self._serve, lane, want))

    def _serve(self, lane: Lane, want: _Want) -> None:
        """After a failure, the next message or poll starts it again."""
        asked, target = want.asked, want.version
        try:
            if lane.values is None:
                self._reload(lane)
            elif asked > want.answered and self._ledger.store.exists(keys.commit(lane.index, lane.commit.version + 1)):
                target = max(target, self._ledger.head(lane.index, lane.commit.version + 1).version)
            while lane.commit.version < target and self._advance(lane, target):
                pass
        except BaseException:
            want.busy = False
            raise
        with self._lock:
            want.busy, want.answered = False, asked
            if want.version == target > lane.commit.version:  # the message was wrong
                want.version = 0
            self._start(lane, want)
        self._done(lane)

    def _advance(self, lane: Lane, target: int) -> bool:
        commit = self._ledger.commit(lane.index, lane.commit.version + 1)
        if commit is None:
            return False
        try:
            if commit.update is not None and target - commit.version < FAR_BEHIND:
                self._apply(lane, commit, versions.fetch_update(self._ledger, commit, lane.shape))
                return True
        except (MissingError, CorruptError):
            pass  # cleaned up, or damaged; a snapshot may get us past it
        self._reload(lane, commit)
        return True

    def _apply(self, lane: Lane, commit: Commit, update: bytes) -> None:
        self._accounts.add(bytes_down=len(update))
        with lane.lock:
            values, lane.values = lane.values, None
            assert values is not None
            lane.released()
            changes.apply(update, lane.shape, values)
            versions.check_values(values, commit)
            lane.settle(commit)
            lane.values, lane.commit = values, commit

    def _reload(self, lane: Lane, passed: Commit | None = None) -> None:
        read = partial(versions.values_at, self._ledger, shape=lane.shape, pinned=self._pinned)
        head, values = versions.newest(self._ledger, lane.index, read)
        self._accounts.add(bytes_down=sum(tensor.nbytes for tensor in values.tensors()))
        with lane.lock:
            lane.released()
            lane.settle(passed or head)
            lane.values, lane.commit = values, head

    def stop(self, wait_s: float) -> None:
        self._jobs.stop(wait_s)
