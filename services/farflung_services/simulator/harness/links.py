"""The network between one process and the store and bus: latency, bandwidth, and hooks that add faults."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from farflung.schema.errors import UnavailableError
from farflung_services.simulator.harness.clock import Event, Process

TIMEOUT_S = 1.0
"""How long a request over a cut link takes to fail."""

Operation = Literal[
    "read", "write", "create", "delete", "exists", "stamp", "list",
    "send", "tail", "listen", "post", "board", "unpost",
]  # fmt: skip


@dataclass(slots=True)
class Request:
    process: Process
    service: Literal["store", "bus"]
    operation: Operation
    key: str = ""
    """The object, prefix, stream or board."""
    data: Any = None
    """The object or message that goes up."""
    reply: Any = None
    """What comes back. For a read, that is the object's bytes, or None if there is no such object."""
    copies: int = 1
    """How many times a sent message enters its stream: 0 loses it, and 2 repeats it."""


Hook = Callable[[Request], None]
"""Runs in the thread that made the request. It may watch, sleep, raise, change the request, or kill the process."""


def _size(data: object) -> int:
    if isinstance(data, bytes):
        return len(data)
    if isinstance(data, list | tuple):
        return sum(map(_size, data))
    return _size(list(data.values())) if isinstance(data, dict) else 0


@dataclass(eq=False)
class _Transfer:
    process: Process
    bytes_left: float
    replan: Event


class Pipe:
    """One direction of a link. The transfers that are under way share its bandwidth equally."""

    def __init__(self, bytes_per_s: float) -> None:
        self._bytes_per_s = bytes_per_s
        self._transfers: list[_Transfer] = []
        self._counted_at = 0.0

    @property
    def bytes_per_s(self) -> float:
        return self._bytes_per_s

    @bytes_per_s.setter
    def bytes_per_s(self, rate: float) -> None:
        self._count_progress()
        self._bytes_per_s = rate
        self._replan()

    def carry(self, process: Process, data: object) -> None:
        if self._bytes_per_s == math.inf or not (size := _size(data)):
            return
        self._count_progress()
        self._replan()
        self._counted_at = process.clock.now
        self._transfers.append(transfer := _Transfer(process, size, process.event()))
        while transfer.bytes_left > 1e-6 and self._bytes_per_s < math.inf:
            share = self._bytes_per_s / len(self._transfers)
            transfer.replan.wait(transfer.bytes_left / share if share else math.inf)
            transfer.replan.clear()
            self._count_progress()
        self._transfers.remove(transfer)
        self._replan()

    def _count_progress(self) -> None:
        if not self._transfers:
            return
        now = self._transfers[0].process.clock.now
        if now > self._counted_at:
            for transfer in self._transfers:
                transfer.bytes_left -= (now - self._counted_at) * self._bytes_per_s / len(self._transfers)
        self._counted_at = now
        self._transfers = [transfer for transfer in self._transfers if not transfer.process.dead]

    def _replan(self) -> None:
        """Each transfer's share is changing, and so is the time at which it will end."""
        for transfer in self._transfers:
            transfer.replan.set()


class Link:
    """By default instant and perfect. Every field may be changed while the run goes on."""

    def __init__(
        self, latency_s: float = 0.0, up_bytes_per_s: float = math.inf, down_bytes_per_s: float = math.inf
    ) -> None:
        self.latency_s = latency_s
        """One way, so a request takes twice this."""
        self.up, self.down = Pipe(up_bytes_per_s), Pipe(down_bytes_per_s)
        self.cut = False
        self.before: list[Hook] = []
        """Called when a request reaches the service. If one raises, the request has no effect."""
        self.after: list[Hook] = []
        """Called when the reply is back. If one raises, the request has had its effect, but the reply is lost."""

    def call(self, request: Request, serve: Callable[[Request], Any]) -> Any:
        """Carry a request to its service, have `serve` answer it there, and carry the reply back."""
        self._cross(request, self.up, request.data, self.before)
        request.reply = serve(request)
        self._cross(request, self.down, request.reply, self.after)
        return request.reply

    def _cross(self, request: Request, pipe: Pipe, data: object, hooks: list[Hook]) -> None:
        process = request.process
        if not self.cut:
            pipe.carry(process, data)
            if self.latency_s:
                process.sleep(self.latency_s)
        if self.cut:
            process.sleep(TIMEOUT_S)
            raise UnavailableError(f"the {request.service} did not answer")
        for hook in hooks:
            hook(request)
        process.stop_here_if_dead()
