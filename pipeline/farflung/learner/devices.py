"""Moving numbers between a CUDA device and the host without making the training thread wait for the device."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from farflung.core.errors import UsageError

Wait = Callable[[], None]


def no_wait() -> None:
    """For a copy that was complete when it returned."""


class Ferry:
    """Carries a fragment's flat vector through one buffer on the device, and a side stream.

    On any other device there is no buffer: the caller reads and writes the host's vector directly.
    """

    def __init__(self, device: torch.device, numel: int) -> None:
        self.pinned = device.type == "cuda"
        self.wait: Wait = no_wait
        """Returns once the last copy no longer uses its host vector."""
        if self.pinned:
            self._side = torch.cuda.Stream(device)
            self._buffer = torch.zeros(numel, dtype=torch.float32, device=device)
            self._buffer.record_stream(self._side)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._side.wait_stream(torch.cuda.current_stream(self._buffer.device))
        with torch.cuda.stream(self._side):
            target.copy_(source, non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        done.record(self._side)
        self.wait = done.synchronize

    def _free_buffer(self, numel: int) -> Tensor:
        torch.cuda.current_stream(self._buffer.device).wait_stream(self._side)
        return self._buffer[:numel]

    @contextmanager
    def outbound(self, host: Tensor) -> Iterator[Tensor]:
        """A vector to fill, which then travels to `host`."""
        if not self.pinned:
            yield host
            return
        buffer = self._free_buffer(len(host))
        yield buffer
        self._copy(host, buffer)

    def inbound(self, host: Tensor) -> Tensor:
        """`host`'s values, ready for the current stream."""
        if not self.pinned:
            return host
        self._copy(self._buffer[: len(host)], host)
        return self._free_buffer(len(host))


class Readings:
    """Scalars that a script hands over, read once their device has got that far."""

    def __init__(self) -> None:
        self.pending: deque[tuple[Tensor, Any]] = deque()

    def take(self, value: Any, wait: bool = False) -> list[Any]:
        """Add a value, unless it is None, and return those that can now be read."""
        if isinstance(value, Tensor) and value.numel() != 1:
            raise UsageError(f"tokens= and loss= take one number, not a tensor of shape {list(value.shape)}")
        if isinstance(value, Tensor) and value.is_cuda:
            copy = value.detach().to("cpu", non_blocking=True)
            self.pending.append((copy, torch.cuda.current_stream(value.device).record_event()))
            value = None
        ready = []
        while self.pending and (wait or self.pending[0][1].query()):
            copy, event = self.pending.popleft()
            event.synchronize()
            ready.append(copy.item())
        if value is not None:
            ready.append(value.item() if isinstance(value, Tensor) else value)
        return ready


def token_count(value: Any) -> int:
    try:
        count = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        count = -1
    if not 0 <= count < 1 << 48:
        raise UsageError(f"tokens= must be a whole number, 0 or more, not {value!r}")
    return count
