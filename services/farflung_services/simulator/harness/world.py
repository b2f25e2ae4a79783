"""One run on virtual time: its bucket and bus, its processes, and an operator's view of them."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

import torch

from farflung.ledger.buses.fallback import FallbackBus
from farflung.ledger.channel import Channel, folder_of
from farflung.ledger.ledger import Ledger
from farflung.schema.control import AdminAction, ControlState
from farflung.schema.errors import FarflungError
from farflung.schema.messages import ActionRecorded
from farflung.schema.records import Commit
from farflung.schema.settings import Settings
from farflung.transport.runtime import Timing
from farflung_services.simulator.harness.bus import Broker, MemoryBus, ObjectChannel
from farflung_services.simulator.harness.clock import Clock, Process
from farflung_services.simulator.harness.links import Link
from farflung_services.simulator.harness.programs import Program
from farflung_services.simulator.harness.store import Bucket, MemoryStore


class UnexpectedError(AssertionError):
    """A process logged an error, which the product does only for what it did not expect."""


class _Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)

    @contextmanager
    def capturing(self, name: str) -> Iterator[None]:
        """Collect a logger's errors, and drop all else that it says."""
        logger = logging.getLogger(name)
        handlers, propagate, level = logger.handlers, logger.propagate, logger.level
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)


class World:
    """Use it in a `with` block, which silences the processes' logs and ends the processes afterwards.

    Args:
        settings: The run's.
        seed: Decides every nonce, every clock's offset and the jitter.
        timing: How often the processes do their periodic work. Idle turns are most of a simulation's cost.
        jitter_s: The longest that a woken thread takes to start.
        serialise: Whether messages cross the bus as bytes, and not as objects. Only then can they take the bucket.
    """

    def __init__(
        self,
        settings: Settings,
        seed: int = 0,
        timing: Timing | None = None,
        jitter_s: float = 0.0,
        serialise: bool = False,
    ) -> None:
        self.clock, self.broker = Clock(seed, jitter_s), Broker()
        self.bucket: Bucket = {}
        self.processes: dict[str, Process] = {}
        self.links: dict[str, Link] = {}
        """Like `processes`, it holds the latest of each name."""
        self.tolerates: Callable[[Process, FarflungError], bool] = lambda process, error: False
        """Whether an error that ends a program only ends its process. Otherwise `run` raises it."""
        self._timing = replace(timing or Timing(), idle_s=math.inf)
        self._serialise = serialise
        self._errors, self._cleanup = _Errors(), ExitStack()
        self.create_run(settings)

    def __enter__(self) -> Self:
        for name in ("farflung", "farflung_services"):
            self._cleanup.enter_context(self._errors.capturing(name))
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        self._cleanup.callback(self.clock.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def now(self) -> float:
        return self.clock.now

    def create_run(self, settings: Settings) -> None:
        """Empty the bucket and create a run in it. `ledger` and `channel` are then an operator's view of that run."""
        self.bucket.clear()
        operator = self._process("operator")
        Ledger.create(MemoryStore(self.bucket, operator, Link()), settings, operator)
        self.ledger, self.channel = self.connect()

    def connect(self, bucket: Bucket | None = None) -> tuple[Ledger, Channel]:
        """A new view of the run, with nothing cached. Its requests take no time and never fail."""
        return self._connect(self._process("operator"), Link(), bucket)

    def _process(self, name: str) -> Process:
        return Process(self.clock, name, self._timing)

    def _connect(self, process: Process, link: Link, bucket: Bucket | None) -> tuple[Ledger, Channel]:
        ledger = Ledger(MemoryStore(self.bucket if bucket is None else bucket, process, link), process)
        bus = MemoryBus(self.broker, process, link, ledger.fence)
        return ledger, Channel(FallbackBus(ledger, bus, folder_of)) if self._serialise else ObjectChannel(bus)

    def start(self, name: str, program: Program, link: Link | None = None, bucket: Bucket | None = None) -> Process:
        """Start a process. Kill, freeze or thaw it through the result. `bucket` points it at another store."""
        process, link = self._process(name), link or Link()
        self.processes[name], self.links[name] = process, link

        def main() -> None:
            try:
                program(process, *self._connect(process, link, bucket))
            except FarflungError as error:
                if not self.tolerates(process, error):
                    raise
            process.kill()

        self.clock.start(process, main)
        return process

    def restart(self, name: str, program: Program) -> Process:
        """Kill the process of this name, and start another on the same link."""
        self.processes[name].kill()
        return self.start(name, program, self.links[name])

    def run(self, seconds: float) -> None:
        self.clock.run(seconds)
        for record in self._errors.records:
            cause = record.exc_info[1] if record.exc_info else None
            raise UnexpectedError(f"an unexpected error was logged: {record.getMessage()}") from cause

    def run_until(self, condition: Callable[[], object], limit_s: float, every_s: float = 0.25) -> bool:
        """Whether the condition, which is asked at this interval, came true within the limit."""
        deadline = self.now + limit_s
        while not condition():
            if self.now >= deadline:
                return False
            self.run(every_s)
        return True

    def admin(self, action: AdminAction) -> ControlState:
        """Record an admin action and announce it, as the commands do."""
        control = self.ledger.record_action(action, "operator")
        self.channel.announce(ActionRecorded(position=control.position))
        return control

    def commits(self) -> list[Commit]:
        """Every version after the initial weights, fragment by fragment."""
        ledger, _ = self.connect()
        return [ledger.require_commit(h.fragment, v) for h in ledger.heads() for v in range(1, h.version + 1)]
