"""Summing a few numbers over the ranks, through the leader.

That takes two hops however many ranks there are. Gloo's all-reduce goes twice round a ring.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from farflung.learner.ranks.mailbox import LEADER, RankGoneError


class Sums:
    """Every rank starts its sums in the same order. `send` takes a rank, and what to hand to that rank's `receive`."""

    def __init__(self, rank: int, size: int, send: Callable[[int, Sequence[object]], None]) -> None:
        self._rank, self._size, self._send = rank, size, send
        self._lock, self._serials = threading.RLock(), itertools.count()
        self._results: dict[int, Future[list[int]]] = {}
        self._terms: dict[int, dict[int, Sequence[int]]] = defaultdict(dict)
        self._gone: set[int] = set()

    def start(self, numbers: Sequence[int], timeout_s: float | None = None) -> Callable[[], list[int]]:
        """The returned call waits for the sums. It raises RuntimeError if they time out, or cannot come any more."""
        result: Future[list[int]] = Future()
        with self._lock:
            self._results[serial := next(self._serials)] = result
            if self._rank == LEADER:
                self.receive(LEADER, serial, numbers)
            elif LEADER in self._gone:
                self._finish(serial, LEADER)
        if self._rank != LEADER:
            with suppress(RankGoneError):  # `lose` follows
                self._send(LEADER, (serial, list(numbers)))

        def wait() -> list[int]:
            try:
                return result.result(timeout_s)
            except TimeoutError:
                raise RuntimeError("the other ranks of this learner did not answer in time") from None

        return wait

    def receive(self, sender: int, serial: int, numbers: Sequence[int] | int) -> None:
        """A follower's term, or the leader's result. A lone number is the rank whose term will never come."""
        with self._lock:
            if self._rank != LEADER:
                self._finish(serial, numbers)
                return
            assert not isinstance(numbers, int)
            self._terms[serial][sender] = numbers
            self._settle(serial)

    def lose(self, rank: int) -> None:
        with self._lock:
            self._gone.add(rank)
            for serial in list(self._terms):
                self._settle(serial)
            for serial in list(self._results) if rank == LEADER else ():
                self._finish(serial, rank)

    def _settle(self, serial: int) -> None:
        terms, outcome = self._terms[serial], None
        if len(terms) == self._size:
            outcome = [sum(column) for column in zip(*self._terms.pop(serial).values(), strict=True)]
        result = outcome if outcome is not None else min(self._gone - terms.keys(), default=None)
        if result is not None:
            for rank in terms.keys() - {LEADER}:
                with suppress(RankGoneError):
                    self._send(rank, (serial, result))
            self._finish(serial, result)

    def _finish(self, serial: int, outcome: Sequence[int] | int) -> None:
        if result := self._results.pop(serial, None):
            if isinstance(outcome, int):
                result.set_exception(RankGoneError(outcome))
            else:
                result.set_result(list(outcome))
