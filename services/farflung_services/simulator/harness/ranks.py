"""The ranks of one learner on virtual time: a transport in memory."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from farflung.learner.ranks.group import Deliver
from farflung.learner.ranks.messages import rank_gone
from farflung_services.simulator.harness.clock import Process


class Fabric:
    """Connects the ranks' processes. A rank has gone once its process is dead, as a closed socket would tell."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.transports: dict[int, MemoryTransport] = {}
        self.collectives: dict[int, dict[int, Any]] = defaultdict(dict)


class MemoryTransport:
    def __init__(self, fabric: Fabric, rank: int, process: Process) -> None:
        self._fabric, self._process, self.rank, self.members = fabric, process, rank, list(range(fabric.size))
        self._mail: list[tuple[int, bytes | None]] = []
        self._collectives = 0
        self._progress = process.event()
        self.closed = False
        fabric.transports[rank] = self
        process.on_death.append(lambda: self.close(together=False))

    def listen(self, deliver: Deliver) -> None:
        def turn() -> float:
            while self._mail:
                deliver(*self._mail.pop(0))
            return math.inf

        self._listener = self._process.spawn("ranks", turn)

    def _post(self, sender: int, message: bytes | None) -> None:
        self._mail.append((sender, message))
        self._listener.wake()
        self._progress.set()

    def send(self, rank: int, message: bytes, wait: bool) -> None:
        self._process.stop_here_if_dead()
        if self._fabric.transports[rank].closed:
            raise rank_gone(rank)
        self._fabric.transports[rank]._post(self.rank, message)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, once all have given theirs."""
        self._collectives += 1
        given = self._fabric.collectives[self._collectives]
        given[self.rank] = value
        for transport in self._fabric.transports.values():
            transport._progress.set()
        while len(given) < self._fabric.size:
            for rank, transport in self._fabric.transports.items():
                if transport.closed and rank not in given:
                    raise rank_gone(rank)
            self._progress.clear()
            self._progress.wait(math.inf)
        self._fabric.collectives.pop(self._collectives - 1, None)
        return [given[rank] for rank in self.members]

    def all_gather(self, message: bytes) -> list[bytes]:
        return self.exchange(message)

    def device_for(self, models: torch.device) -> torch.device:
        return models

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, sizes_in: list[int], sizes_out: list[int]) -> None:
        incoming.copy_(torch.cat([parts[self.rank] for parts in self.exchange(outgoing.split(sizes_out))]))

    def close(self, together: bool) -> None:
        if not self.closed:
            self.closed = True
            for transport in self._fabric.transports.values():
                if transport is not self:
                    transport._post(self.rank, None)
