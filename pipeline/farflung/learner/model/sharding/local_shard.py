"""The part of a tensor that this rank holds, whether that is strided, complex, or sharded over ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from farflung.learner.model.sharding.dtensors import is_distributed, region_of
from farflung.learner.model.sharding.regions import Region, Runs

T = TypeVar("T", bound=Tensor)

_FLOAT8_ALL_GATHER = ("WeightWithDynamicFloat8CastTensor",)
"""torchao's wrapper for FSDP2. It keeps the exact values, and casts them only as they are gathered."""


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a tensor has no memory of its own, like torchao's subclasses, which keep their values in others."""
    try:
        return tensor.numel() > 0 and tensor.data_ptr() == 0
    except RuntimeError:
        return True


def as_stretch(flat: T, shape: Sequence[int], start: int) -> T:
    """Mark a plain vector as the elements from `start` on of a tensor of this shape, as flat sharding cuts them."""
    vars(flat)["farflung_stretch"] = (torch.Size(shape), start)
    return flat


def whole_shape(tensor: Tensor) -> torch.Size:
    shape: torch.Size = getattr(tensor, "farflung_stretch", (tensor.shape,))[0]
    return shape


def local_of(tensor: Tensor, real: bool) -> Tensor:
    found: Any = getattr(tensor, "_local_tensor", tensor)  # `to_local` takes ten times as long
    local: Tensor = found._tensor if type(found).__name__ in _FLOAT8_ALL_GATHER else found
    return torch.view_as_real(local.detach()) if real and local.is_complex() else local


def locals_of(tensors: list[Tensor]) -> list[Tensor]:
    """With each complex number as two. For the usual kinds, the loops run in C."""
    found = list(map(getattr, tensors, repeat("_local_tensor"), tensors))
    wrapped = any(kind.__name__ in _FLOAT8_ALL_GATHER for kind in set(map(type, found)))
    if wrapped or any(dtype.is_complex for dtype in set(map(attrgetter("dtype"), found))):
        return [local_of(tensor, real=True) for tensor in tensors]
    return found


class LocalShard:
    """Addressed in its own row-major order, which is its region packed. `real` counts a complex number as two."""

    def __init__(self, tensor: Tensor, real: bool = False) -> None:
        self._tensor, self._real = tensor, real
        self.local = local_of(tensor, real).detach()

    @cached_property
    def region(self) -> Region:
        if is_distributed(self._tensor):
            return region_of(self._tensor, self._real)
        shape, start = getattr(self._tensor, "farflung_stretch", (self.local.shape, 0))
        return Region.flat(shape.numel(), start, start + self.local.numel())

    def _rows(self, start: int, stop: int) -> tuple[Tensor, slice]:
        row = self.local.shape[1:].numel()
        first = start // row
        return self.local[first : -(-stop // row)], slice(start - first * row, stop - first * row)

    def read(self, start: int, stop: int) -> Tensor:
        if self.local.is_contiguous():
            return self.local.view(-1)[start:stop]
        rows, span = self._rows(start, stop)
        return rows.reshape(-1)[span]

    @contextmanager
    def _editing(self, start: int, stop: int) -> Iterator[Tensor]:
        if self.local.is_contiguous():
            yield self.read(start, stop)
            return
        rows, span = self._rows(start, stop)
        flat = rows.contiguous().view(-1)
        yield flat[span]
        rows.copy_(flat.view(rows.shape))

    def take(self, runs: Runs) -> Tensor:
        return runs.take(self.read(*runs.bounds), runs.bounds[0])

    def put(self, runs: Runs, packed: Tensor, keep: float = 0.0) -> None:
        """Keeps a share of what was there. Replicas get the same bits, however their runs are cut."""
        with self._editing(*runs.bounds) as window:
            if keep and len(runs.starts) == 1 and (packed.device, packed.dtype) == (window.device, window.dtype):
                window.lerp_(packed, 1 - keep)
                return
            if keep:
                packed = packed.to(window.device)
                packed = runs.take(window, runs.bounds[0]).to(packed.dtype).lerp(packed, 1 - keep)
            runs.put(window, packed, runs.bounds[0])
