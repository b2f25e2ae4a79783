"""Reading and writing a stretch of a tensor that may be strided, complex, or sharded over ranks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from farflung.core.errors import ModelMismatchError


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


class Slab:
    """The rows of a tensor that this rank holds, addressed in the whole tensor's row-major order."""

    def __init__(self, tensor: Tensor, real: bool = False) -> None:
        self.local, first_row = tensor.detach(), 0
        self.sharded = False
        self.original = True
        """False on a rank that only holds a replica of another rank's shard."""
        if is_distributed(tensor):
            first_row = self._locate(self.local)
        if real and self.local.is_complex():
            self.local = torch.view_as_real(self.local)
        self._row = math.prod(self.local.shape[1:])
        self._offset = first_row * self._row

    def _locate(self, tensor: Any) -> int:
        self.local, first_row, mesh = tensor.to_local(), 0, tensor.device_mesh
        for dimension, placement in enumerate(tensor.placements):
            coordinate = mesh.get_local_rank(dimension)
            if placement.is_replicate():
                self.original &= coordinate == 0
            elif type(placement).__name__ == "Shard" and placement.dim == 0 and not self.sharded:
                self.sharded = True
                first_row = coordinate * -(-tensor.shape[0] // mesh.size(dimension))
            else:
                raise ModelMismatchError(
                    f"is placed as {tensor.placements}; a learner may be replicated or sharded by rows, "
                    "as DDP and FSDP2 do, but not tensor-parallel"
                )
        return first_row

    def overlap(self, start: int, stop: int) -> tuple[int, int]:
        """The part of a stretch that is held here; empty if none is."""
        start = max(start, self._offset)
        return start, max(start, min(stop, self._offset + self.local.numel()))

    def _rows(self, start: int, stop: int) -> tuple[Tensor, slice]:
        start, stop = start - self._offset, stop - self._offset
        first = start // self._row
        return self.local[first : -(-stop // self._row)], slice(start - first * self._row, stop - first * self._row)

    def read(self, start: int, stop: int) -> Tensor:
        if self.local.is_contiguous():
            return self.local.view(-1)[start - self._offset : stop - self._offset]
        rows, span = self._rows(start, stop)
        return rows.reshape(-1)[span]

    @contextmanager
    def editing(self, start: int, stop: int) -> Iterator[Tensor]:
        if self.local.is_contiguous():
            yield self.read(start, stop)
            return
        rows, span = self._rows(start, stop)
        flat = rows.contiguous().view(-1)
        yield flat[span]
        rows.copy_(flat.view(rows.shape))

    def write(self, start: int, flat: Tensor, keep: float = 0.0) -> None:
        """Write what is held here of the stretch that begins at `start`, keeping a share of what was there."""
        low, high = self.overlap(start, start + len(flat))
        if low < high:
            with self.editing(low, high) as target:
                source = flat[low - start : high - start]
                if keep:
                    source = source.to(target.device)
                    source = torch.lerp(source, target.to(source.dtype), keep)
                target.copy_(source)
