"""A learner's part in the isotropic merge, on a fragment's I/O rank, where the ranks' shares make whole matrices."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from farflung.learner.model.devices import SideStream, Wait
from farflung.learner.model.replica import Replica
from farflung.numerics import deltas, isotropic
from farflung.numerics.memory import zeros
from farflung.schema.matrices import Matrix

log = logging.getLogger(__name__)


def matrix_in(values: Tensor, matrix: Matrix) -> Tensor:
    return values[matrix.span].view(matrix.rows, matrix.columns)


def own_fragments(replica: Replica) -> list[int]:
    """Those that this rank would even out."""
    own = (index for index, share in enumerate(replica.shares) if share.io_rank == replica.ranks.rank)
    return [index for index in own if replica.layout.matrices(index)]


class Isotropic:
    """For a model on the CPU."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def recode(self, index: int, payload: bytes, codec: str) -> bytes:
        """From a finely coded contribution to the one that is uploaded. For a background thread."""
        values = zeros(self._replica.shapes[index].numel)
        buffers = isotropic.decode(payload, self._replica.shapes[index], values)
        for matrix in self._replica.layout.matrices(index):
            isotropic.even_out(matrix_in(values, matrix))
        return deltas.encode(values, codec, buffers)

    def attend(self) -> None:
        """The script's thread calls this as it steps or waits."""

    def stop(self) -> None:
        pass


class SideStreamIsotropic(Isotropic):
    """The CPU decodes and encodes, and the GPU holds one matrix at a time.

    Only the script's thread may call CUDA. So a fragment waits until that thread calls `attend`, which queues its
    matrices on a side stream and does not wait for them.
    """

    host_bytes_a_value = 4.0

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        self._side, own = SideStream(replica.device), own_fragments(replica)
        self._numel = max(replica.shapes[index].numel for index in own)
        self._waiting: deque[tuple[Tensor, Callable[[], None], Future[Wait]]] = deque()
        self._stopped = self._warned = False
        self._spare = [self._new_memory()]
        """Host memory that the device has used. It is kept, since pinning takes long."""
        replica.staging.pin(id(self._spare[0]), self._spare[0])
        matrices = (matrix for index in own for matrix in replica.layout.matrices(index))
        largest = max(matrices, key=lambda matrix: matrix.device_bytes)._replace(start=0)
        with self._side.queue():  # which loads the library for products, and leaves the stream its memory
            self._even_out(torch.zeros(1, device=replica.device).expand(largest.rows, largest.columns), largest)

    def _new_memory(self) -> Tensor:
        return zeros(int(self._numel * self.host_bytes_a_value), torch.uint8)

    def recode(self, index: int, payload: bytes, codec: str) -> bytes:
        shape = self._replica.shapes[index]
        with self._host_memory() as memory:
            values = memory.view(torch.float32)[: shape.numel]
            buffers = isotropic.decode(payload, shape, values)
            self._on_device(memory, partial(self._even_out_all, index, values))
            return deltas.encode(values, codec, buffers)

    def _even_out_all(self, index: int, values: Tensor) -> None:
        for matrix in self._replica.layout.matrices(index):
            if (evened := self._even_out(matrix_in(values, matrix), matrix)) is not None:
                matrix_in(values, matrix).copy_(evened, non_blocking=True)

    def _even_out(self, values: Tensor, matrix: Matrix) -> Tensor | None:
        """On a copy, so that a lack of memory half way spoils nothing."""
        try:
            there = torch.empty(values.shape, dtype=torch.float32, device=self._side.device)
            isotropic.even_out(there.copy_(values, non_blocking=True), self._side.fast_dtype)
        except torch.OutOfMemoryError:  # training comes first
            if not self._warned:
                text = "the GPU lacks %d MB to even out a matrix of %d × %d, so it is sent as it is, at some loss"
                log.warning(text, matrix.device_bytes // 10**6, matrix.rows, matrix.columns)
            self._warned = True
            return None
        return there

    @contextmanager
    def _host_memory(self) -> Iterator[Tensor]:
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = self._new_memory()
        yield memory
        self._spare.append(memory)

    def _on_device(self, memory: Tensor, work: Callable[[], None]) -> None:
        queued: Future[Wait] = Future()
        self._waiting.append((memory, work, queued))
        if self._stopped:
            queued.cancel()
        wait = queued.result()
        wait()

    def attend(self) -> None:
        while self._waiting and not self._stopped:
            memory, work, queued = self._waiting[0]
            self._replica.staging.pin(id(memory), memory)
            with self._side.queue():
                work()
            self._waiting.popleft()
            queued.set_result(self._side.wait)

    def stop(self) -> None:
        self._stopped = True
        for _, _, queued in self._waiting.copy():
            queued.cancel()
