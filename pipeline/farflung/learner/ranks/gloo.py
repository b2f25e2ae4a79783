"""The ranks' transport on torch.distributed.

It has Gloo groups of its own, so it neither disturbs the script's collectives nor shares their timeout.
"""

import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from farflung.learner.ranks.group import Deliver
from farflung.learner.ranks.messages import RankGoneError, rank_gone

PATIENCE = timedelta(days=365)
"""Followers wait for as long as a pause lasts. A rank that dies closes its sockets, which ends the wait at once."""
CLOSE_S = 1.0

_HEADER_BYTES = 1024
"""A message that fits in here takes one hop. A longer one follows its header."""
_SIZE = struct.Struct("<q")
_GOODBYE = -1
_MAIL, _NEVER_SENT = 0, 1
_UNCONFIRMED = 256


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def exchange_device(backends: str, models: torch.device) -> torch.device:
    """`backends` is as in "cpu:gloo,cuda:nccl". A group that was made without one may serve accelerators alone."""
    served = dict(pair.split(":") for pair in backends.split(","))
    if served.get(models.type, "gloo") != "gloo":
        return models
    if "cpu" in served:
        return torch.device("cpu")
    return models if models.type in served else torch.device(next(iter(served)))


class GlooTransport:
    """`members` are ranks of the world. `group` is a group of the script's that holds just those, if there is one."""

    def __init__(self, members: Sequence[int], group: Any = None) -> None:
        self.members, self.rank = list(members), members.index(dist.get_rank())
        self._made: list[Any] = []
        self._collectives, self._mail = self._new_group("gloo", PATIENCE), self._new_group("gloo", PATIENCE)
        whole_world = len(members) == dist.get_world_size()
        self._backend = group or (dist.group.WORLD if whole_world else self._new_group(None, None))
        peers = [rank for rank in range(len(members)) if rank != self.rank]
        self._locks = {rank: threading.Lock() for rank in peers}
        self._sending: dict[int, deque[Any]] = {rank: deque() for rank in peers}
        self._threads: dict[int, threading.Thread] = {}

    def _new_group(self, backend: str | None, timeout: timedelta | None) -> Any:
        partial = len(self.members) < dist.get_world_size()
        self._made.append(dist.new_group(self.members, timeout, backend, use_local_synchronization=partial))
        return self._made[-1]

    def listen(self, deliver: Deliver) -> None:
        """One thread for each peer, since Gloo reports a closed socket only to those who wait for that very rank."""
        for rank in self._locks:
            thread = threading.Thread(target=self._listen, args=(rank, deliver), name="farflung-ranks", daemon=True)
            self._threads[rank] = thread
            thread.start()

    def _listen(self, rank: int, deliver: Deliver) -> None:
        try:
            with suppress(RuntimeError):
                while True:
                    header = self._receive(rank, _HEADER_BYTES)
                    (size,), inline = _SIZE.unpack_from(header), header[_SIZE.size :]
                    if size == _GOODBYE:
                        break
                    deliver(rank, inline[:size] if size <= len(inline) else self._receive(rank, size))
        finally:
            deliver(rank, None)

    def _receive(self, rank: int, size: int) -> memoryview:
        data = np.empty(size, dtype=np.uint8)
        self._mail.recv([torch.from_numpy(data)], rank, _MAIL).wait()
        return data.data

    def send(self, rank: int, message: bytes, wait: bool) -> None:
        short = len(message) <= _HEADER_BYTES - _SIZE.size
        self._post(rank, len(message), message if short else b"", None if short else _tensor(message), wait)

    def _post(self, rank: int, size: int, inline: bytes = b"", body: Tensor | None = None, wait: bool = False) -> None:
        header, sending = _tensor((_SIZE.pack(size) + inline).ljust(_HEADER_BYTES, b"\0")), self._sending[rank]
        try:
            with self._locks[rank]:
                sending.extend(self._mail.send([part], rank, _MAIL) for part in (header, body) if part is not None)
                awaited = [sending.pop()] if wait else []
                while len(sending) > _UNCONFIRMED:
                    awaited.append(sending.popleft())
            for work in awaited:
                work.wait()
        except RuntimeError:
            raise rank_gone(rank) from None

    def all_gather(self, message: bytes) -> list[bytes]:
        if not dist.is_initialized():
            raise RuntimeError("the process group has been destroyed; leave the run before destroying it")
        heads = self._gather_padded(_SIZE.pack(len(message)) + message[:_HEADER_BYTES], _SIZE.size + _HEADER_BYTES)
        sizes = [_SIZE.unpack_from(head)[0] for head in heads]
        parts = [head[_SIZE.size :] for head in heads]
        if max(sizes) > _HEADER_BYTES:
            parts = self._gather_padded(message, max(sizes))
        return [part[:size] for part, size in zip(parts, sizes, strict=True)]

    def _gather_padded(self, message: bytes, size: int) -> list[bytes]:
        parts = [torch.empty(size, dtype=torch.uint8, device="cpu") for _ in self.members]
        dist.all_gather(parts, _tensor(message.ljust(size, b"\0")), self._collectives)
        return [part.numpy().tobytes() for part in parts]

    def device_for(self, models: torch.device) -> torch.device:
        return exchange_device(dist.get_backend_config(self._backend), models)

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, sizes_in: list[int], sizes_out: list[int]) -> None:
        dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, self._backend)

    def close(self, together: bool) -> None:
        """No thread may be left inside Gloo: one that woke while Python exits would abort the process."""
        for rank in self._threads:
            with suppress(RankGoneError):
                self._post(rank, _GOODBYE)
        deadline = time.monotonic() + CLOSE_S
        for thread in self._threads.values():
            thread.join(max(0.0, deadline - time.monotonic()))
        for rank, thread in self._threads.items():
            with suppress(RuntimeError):  # a wait that times out closes every socket of the group
                if thread.is_alive():
                    self._mail.recv([_tensor(b"\0")], rank, _NEVER_SENT).wait(timedelta(milliseconds=1))
                while self._sending[rank]:
                    self._sending[rank].popleft().wait(timedelta(seconds=CLOSE_S))
            thread.join(CLOSE_S)
        while together and self._made and dist.is_initialized():
            dist.destroy_process_group(self._made.pop())
