"""Moving numbers between a CUDA device and the host without making the training thread wait for the device."""

import operator
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from farflung.numerics.memory import MAPPED_BYTES, hide_from_forks
from farflung.schema.errors import UsageError

Wait = Callable[[], None]
GLANCE_S = 0.001
PATIENCE_S = 3600.0
"""A copy queues behind the script's collectives, for which people allow up to half an hour."""


def no_wait() -> None:
    """For a copy that was complete when it returned."""


def _unpin(host: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


class SideStream:
    """Work beside training. A count follows it down the stream, so that other threads see its end in plain memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.fast_dtype = torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32
        with torch.cuda.stream(self.stream):
            self._queued, self._count = 0, torch.zeros(1, dtype=torch.int64, device=device)
        self._done = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        self.wait: Wait = no_wait
        """Returns once all that has been queued so far is done. Any thread may call it."""

    @contextmanager
    def queue(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream):
            yield
            self._done.copy_(self._count.add_(1), non_blocking=True)
        self._queued += 1
        self.wait = partial(_wait_for, self._done.numpy(), self._queued)


class StagingBuffer:
    """Carries a flat vector through one buffer on the device, and a side stream.

    On any other device there is no buffer: the caller reads and writes the host's vector directly.
    Only the script's thread calls CUDA, since a call from another can break the capture of a CUDA graph.
    """

    def __init__(self, device: torch.device, numel: int) -> None:
        self.staged = device.type == "cuda"
        self.wait: Wait = no_wait
        """Returns once the last copy no longer uses its host vector. Any thread may call it."""
        self._pinned: dict[Hashable, Tensor] = {}
        if self.staged:
            self._side = SideStream(device)
            self._buffer = self.shared(torch.zeros(numel, dtype=torch.float32, device=device))

    def shared(self, there: Tensor) -> Tensor:
        """Tell the allocator that `copy` will use this."""
        there.record_stream(self._side.stream)
        return there

    def pin(self, purpose: Hashable, host: Tensor) -> None:
        """Lock a vector's pages where they are. PyTorch's pinned allocator would round it up to a power of two."""
        before = self._pinned.get(purpose)
        if not self.staged or before is host or host.nbytes < MAPPED_BYTES:  # a small one has no pages of its own
            return
        if before is not None:
            _unpin(self._pinned.pop(purpose), self._side.device)
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)))
        hide_from_forks(host)
        self._pinned[purpose] = host

    def close(self) -> None:
        while self._pinned:
            with suppress(RuntimeError):  # the device has failed
                _unpin(self._pinned.popitem()[1], self._side.device)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Beside the current stream, once that has got this far."""
        self._side.stream.wait_stream(torch.cuda.current_stream(self._buffer.device))
        with self._side.queue():
            target.copy_(source, non_blocking=True)
        self.wait = self._side.wait

    def await_copies(self) -> None:
        """The current stream waits, and the host does not."""
        torch.cuda.current_stream(self._buffer.device).wait_stream(self._side.stream)

    def vector(self, numel: int) -> Tensor:
        """The buffer, for the current stream."""
        self.await_copies()
        return self._buffer[:numel]

    @contextmanager
    def outbound(self, host: Tensor) -> Iterator[Tensor]:
        """A vector to fill, which then travels to `host`."""
        if not self.staged:
            yield host
            return
        vector = self.vector(len(host))
        yield vector
        self.copy(host, vector)

    def inbound(self, host: Tensor) -> Tensor:
        """`host`'s values, ready for the current stream."""
        if not self.staged:
            return host
        self.copy(self._buffer[: len(host)], host)
        return self.vector(len(host))


def _wait_for(done: Any, copies: int) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while done[0] < copies:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the GPU has not finished a copy in {PATIENCE_S:,.0f} s; it, or a collective, has hung")
        time.sleep(GLANCE_S)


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
    if count < 0:
        raise UsageError(f"tokens= must be a whole number, 0 or more, not {value!r}")
    if count >= 1 << 48:
        raise UsageError(
            f"tokens={value!r} is too large: one step counts fewer than 2**48. "
            "Pass what this rank has trained on since the last call"
        )
    return count
