"""A fragment's published values, and their hash."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from farflung.core.errors import CorruptError
from farflung.core.layout import Layout
from farflung.numerics.frames import as_bytes, size_limit
from farflung.numerics.memory import zeros


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CorruptError(f"{name!r} is not a dtype that this PyTorch knows")
    return dtype


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    hasher = xxhash.xxh3_128()
    for tensor in tensors:
        hasher.update(as_bytes(tensor).numpy().data)
    return hasher.hexdigest()


class Shape:
    """What the numerics need to know of one fragment of a layout."""

    def __init__(self, layout: Layout, index: int) -> None:
        fragment = layout.fragments[index]
        self.numel = fragment.numel
        self.blocks = torch.tensor([piece.blocks for piece in fragment.pieces], device="cpu")
        self._starts = (self.blocks.cumsum(0) - self.blocks).numpy()
        self.embedding = torch.tensor([layout.tensors[piece.tensor].embedding for piece in fragment.pieces])
        self.buffers = [(piece.numel, named_dtype(layout.tensors[piece.tensor].dtype)) for piece in fragment.buffers]
        raw_bytes = 4 * self.numel + sum(numel * dtype.itemsize for numel, dtype in self.buffers)
        self.size_limit = size_limit(raw_bytes, len(self.buffers))

    def per_block(self, per_piece: Tensor) -> Tensor:
        return torch.from_numpy(per_piece.numpy().repeat(self.blocks.numpy())).view(-1, 1)

    def per_piece(self, per_block: Tensor) -> Tensor:
        """Sums, as float64. NumPy adds in pairs, so a long one loses no precision."""
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.add.reduceat(per_block.numpy(), self._starts)).double()

    def empty(self, pinned: bool = False) -> "Values":
        return Values(
            zeros(self.numel, pinned=pinned),
            [torch.empty(numel, dtype=dtype, device="cpu") for numel, dtype in self.buffers],
        )


@dataclass
class Values:
    parameters: Tensor
    """Flat fp32, with zeros between the pieces."""
    buffers: list[Tensor]

    def tensors(self) -> list[Tensor]:
        return [self.parameters, *self.buffers]

    def hash(self) -> str:
        return hash_tensors(self.tensors())
