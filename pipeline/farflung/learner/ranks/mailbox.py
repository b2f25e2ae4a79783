"""Messages between the ranks of a learner, which any thread may send. Those of one sender arrive in order."""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

LEADER = 0
_HEADER_BYTES = 1024
"""A message that fits in here takes one hop. A longer one follows its header."""
_SIZE = struct.Struct("<q")
_GOODBYE = -1
_MAIL, _NEVER_SENT = 0, 1
_UNCONFIRMED = 256
CLOSE_S = 1.0


class RankGoneError(RuntimeError):
    """Like Gloo's own, and unlike Farflung's, it is nothing to try again."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} of this learner has stopped, so the others stop too; its own log says why")


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Mailbox:
    """`deliver` gets each message, and None once its sender has gone. It must not wait."""

    def __init__(self, group: Any, deliver: Callable[[int, memoryview | None], None]) -> None:
        self._group, self._deliver = group, deliver
        peers = [rank for rank in range(group.size()) if rank != group.rank()]
        self._locks = {rank: threading.Lock() for rank in peers}
        self._sending: dict[int, deque[Any]] = {rank: deque() for rank in peers}
        # One thread for each, since Gloo reports a closed socket only to those who wait for that very rank.
        self._threads = {
            rank: threading.Thread(target=self._listen, args=(rank,), name="farflung-mailbox", daemon=True)
            for rank in peers
        }
        for thread in self._threads.values():
            thread.start()

    def send(self, rank: int, message: bytes) -> None:
        """A short message is only handed over, so the script's thread does not wait for its receiver."""
        short = len(message) <= _HEADER_BYTES - _SIZE.size
        self._post(rank, len(message), message if short else b"", None if short else _tensor(message))

    def _post(self, rank: int, size: int, inline: bytes = b"", body: Tensor | None = None) -> None:
        header, sending = _tensor((_SIZE.pack(size) + inline).ljust(_HEADER_BYTES, b"\0")), self._sending[rank]
        try:
            with self._locks[rank]:
                sending.append(self._group.send([header], rank, _MAIL))
                waits = [sending.popleft()] if len(sending) > _UNCONFIRMED else []
                waits += [] if body is None else [self._group.send([body], rank, _MAIL)]
            for work in waits:
                work.wait()
        except RuntimeError:
            raise RankGoneError(rank) from None

    def _receive(self, rank: int, size: int) -> memoryview:
        data = np.empty(size, dtype=np.uint8)
        self._group.recv([torch.from_numpy(data)], rank, _MAIL).wait()
        return data.data

    def _listen(self, rank: int) -> None:
        try:
            with suppress(RuntimeError):
                while (size := _SIZE.unpack_from(header := self._receive(rank, _HEADER_BYTES))[0]) != _GOODBYE:
                    inline = header[_SIZE.size :]
                    self._deliver(rank, inline[:size] if size <= len(inline) else self._receive(rank, size))
        finally:
            self._deliver(rank, None)

    def close(self) -> None:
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
                    self._group.recv([_tensor(b"\0")], rank, _NEVER_SENT).wait(timedelta(milliseconds=1))
                while self._sending[rank]:
                    self._sending[rank].popleft().wait(timedelta(seconds=CLOSE_S))
            thread.join(CLOSE_S)
