"""`run.log`: what a script logs, on its way to the run's journal."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from farflung.learner.model.devices import Readings
from farflung.ledger.endings import describe_error, record_ending
from farflung.ledger.journal.writer import JournalWriter
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import FarflungError, UsageError
from farflung.schema.journal import source_of

MOST_NAMES = 1024
LONGEST_NAME = 200
CLOSE_S = 3.0


def checked(values: object) -> Iterator[tuple[str, float | Tensor]]:
    """A tensor stays on its device."""
    if not isinstance(values, Mapping):
        raise UsageError(f'log takes names and numbers, such as {{"grad_norm": 1.5}}, not a {type(values).__name__}')
    for name, value in values.items():
        if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
            raise UsageError(f"{name!r} cannot name a curve; use 1 to {LONGEST_NAME} printable characters")
        yield name, _number(name, value)


def _number(name: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise UsageError(f"{name!r} must be one number, not a tensor of shape {list(value.shape)}")
        return value.detach().full_tensor() if hasattr(value, "full_tensor") else value.detach()  # type: ignore[attr-defined]
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"{name!r} must be a number, not {value!r}")


class MetricLogger:
    """Every rank that reaches the store has one, to report its traffic. Only one that `speaks` keeps what is logged."""

    def __init__(self, ledger: Ledger | None, learner: str, incarnation: int, speaks: bool) -> None:
        self._learner, self._incarnation = learner, incarnation
        self._source, self._speaks = source_of(learner), speaks
        self._readings: dict[str, Readings] = defaultdict(Readings)
        self._moments: dict[str, deque[tuple[int, float]]] = defaultdict(deque)
        """The tokens and time of each value that is still on its way from a device."""
        self._ledger, self._closing = ledger, False
        if ledger:
            self._writer, self._closed = JournalWriter(ledger, "learner"), ledger.runtime.event()
            self._worker = ledger.runtime.spawn("journal", self._turn)

    def log(self, values: object, tokens: int) -> None:
        numbers = dict(checked(values))
        if len(self._moments.keys() | numbers.keys()) > MOST_NAMES:
            raise UsageError(f"over {MOST_NAMES:,} names have been logged; keep steps and the like out of the names")
        for name, value in numbers.items():
            moments = self._moments[name]
            if self._ledger and self._speaks:
                moments.append((tokens, self._ledger.runtime.wall()))
                self._read(name, value, wait=not (isinstance(value, Tensor) and value.is_cuda))

    def log_after_leaving(self, values: Mapping[str, float], tokens: int) -> None:
        """It waits for the store, since no thread is left to."""
        if self._ledger and self._speaks:
            for name, value in values.items():
                self._writer.point(name, self._source, value, tokens)
            self._writer.try_to_flush()

    def record_error(self, error: BaseException, rank: int) -> None:
        """Each rank does so for itself, since the others would see only that it has gone."""
        if ledger := self._ledger:
            done = ledger.runtime.event()

            def record() -> float:
                if not done.wait(0):
                    record_ending(ledger, self._learner, self._incarnation, *describe_error(error, rank))
                done.set()
                return CLOSE_S

            worker = ledger.runtime.spawn("ending", record)
            done.wait(CLOSE_S)
            worker.stop()

    def _read(self, name: str, value: float | Tensor | None, wait: bool) -> None:
        for number in self._readings[name].take(value, wait):
            self._writer.point(name, self._source, float(number), *self._moments[name].popleft())

    def _turn(self) -> float:
        closing = self._closing
        if (closing or self._writer.due) and not self._closed.wait(0):
            self._writer.try_to_flush()
        if closing:
            if self._ledger and not self._closed.wait(0):
                with suppress(FarflungError):  # it takes the last batch back, if that has landed in another run
                    self._ledger.fence.check()
            self._closed.set()
        return 1.0

    def close(self, within_s: float) -> None:
        if self._ledger:
            for name in self._readings:
                with suppress(RuntimeError):  # the device has failed
                    self._read(name, None, wait=True)
            self._closing = True
            self._worker.wake()
            self._closed.wait(max(0.0, min(CLOSE_S, within_s)))
            self._worker.stop(0.1)
