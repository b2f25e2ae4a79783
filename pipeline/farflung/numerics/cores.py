"""Sharing one fragment's arithmetic out over several cores. The kernels, zstd and the hashes all release the GIL."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import pairwise
from typing import TypeVar

from farflung.numerics.codecs import CHUNK

T = TypeVar("T")

FEWEST_CHUNKS = 4
"""In a stretch. Less work than that does not pay for waking a thread."""
STRETCHES_A_CORE = 4
"""So that a core which is busy with something else holds up little."""


class Cores:
    """Any number of threads may use it at once. With one core it starts no thread, as virtual time requires."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._helpers = ThreadPoolExecutor(count - 1, "farflung-core") if count > 1 else None
        self._tasks: set[object] = set()

    def stretches(self, numel: int) -> list[slice]:
        """Runs of whole chunks. No chunk's result depends on another's, so the cuts change no bit."""
        chunks = -(-numel // CHUNK)
        count = max(1, min(STRETCHES_A_CORE * self.count, chunks // FEWEST_CHUNKS)) if self._helpers else 1
        cuts = (min(numel, number * chunks // count * CHUNK) for number in range(count + 1))
        return [slice(start, stop) for start, stop in pairwise(cuts)]

    @contextmanager
    def among_others(self, numel: int) -> Iterator[list[slice]]:
        """Stretches for one of many like tasks. While there is a task for every core, cutting them up only costs."""
        self._tasks.add(task := object())
        try:
            yield self.stretches(numel) if len(self._tasks) < self.count else [slice(0, numel)]
        finally:
            self._tasks.discard(task)

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """The results, or the first call's error, once none is running. The calls must not wait for any I/O.

        The caller works too, and so never waits for a helper that another caller has.
        """
        if self._helpers is None or len(calls) < 2:
            return [call() for call in calls]
        outcomes: list[Future[T]] = [Future() for _ in calls]
        waiting = deque(zip(calls, outcomes, strict=True))

        def work() -> None:
            while True:
                try:
                    call, outcome = waiting.popleft()
                except IndexError:
                    return
                try:
                    outcome.set_result(call())
                except Exception as error:
                    outcome.set_exception(error)

        for _ in range(min(self.count, len(calls)) - 1):
            self._helpers.submit(work)
        work()
        wait(outcomes)
        return [outcome.result() for outcome in outcomes]


ONE_CORE = Cores(1)
