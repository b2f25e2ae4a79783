"""A fragment's published values, and their hash."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from farflung.numerics.memory import zeros
from farflung.numerics.tensor_frames import as_bytes
from farflung.schema.errors import CorruptError
from farflung.schema.frames import size_limit
from farflung.schema.layout import Fragment, Layout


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


def _room(numel: int, dtype: torch.dtype) -> int:
    """In fp32 values, and a multiple of 16 bytes, so that any dtype can follow."""
    return -(-numel * dtype.itemsize // 16) * 4


class FragmentShape:
    """What the numerics need to know of one fragment of a layout."""

    def __init__(self, layout: Layout, index: int | Fragment) -> None:
        fragment = index if isinstance(index, Fragment) else layout.fragments[index]
        self.numel = fragment.numel
        self.blocks = torch.tensor([piece.blocks for piece in fragment.pieces], dtype=torch.int64, device="cpu")
        self._starts = (self.blocks.cumsum(0) - self.blocks).numpy()
        self.embedding = torch.tensor([layout.tensors[piece.tensor].embedding for piece in fragment.pieces])
        self.averaged = torch.tensor([layout.tensors[piece.tensor].averaged for piece in fragment.pieces])
        self.buffers = [(piece.numel, named_dtype(layout.tensors[piece.tensor].dtype)) for piece in fragment.buffers]
        raw_bytes = 4 * self.numel + sum(numel * dtype.itemsize for numel, dtype in self.buffers)
        self.size_limit = size_limit(raw_bytes, len(self.buffers))

    def resized(self, numel: int) -> "FragmentShape":
        """Enough of another rank's share to read its payloads."""
        other = copy.copy(self)
        other.numel = numel
        return other

    def per_block(self, per_piece: Tensor) -> Tensor:
        return torch.from_numpy(per_piece.numpy().repeat(self.blocks.numpy())).view(-1, 1)

    def per_piece(self, per_block: Tensor) -> Tensor:
        """Sums, as float64. NumPy adds in pairs, so a long one loses no precision."""
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.add.reduceat(per_block.numpy(), self._starts)).double()

    @property
    def room(self) -> int:
        """The length of an fp32 vector that holds the buffers too."""
        return self.numel + sum(_room(numel, dtype) for numel, dtype in self.buffers)

    def within(self, vector: Tensor) -> "FragmentValues":
        """As views of such a vector."""
        buffers, at = [], self.numel
        for numel, dtype in self.buffers:
            buffers.append(vector[at : at + _room(numel, dtype)].view(dtype)[:numel])
            at += _room(numel, dtype)
        return FragmentValues(vector[: self.numel], buffers)

    def empty(self) -> "FragmentValues":
        return FragmentValues(
            zeros(self.numel),
            [torch.empty(numel, dtype=dtype, device="cpu") for numel, dtype in self.buffers],
        )


@dataclass
class FragmentValues:
    parameters: Tensor
    """Flat fp32, with zeros between the pieces."""
    buffers: list[Tensor]

    def tensors(self) -> list[Tensor]:
        return [self.parameters, *self.buffers]

    def hash(self) -> str:
        return hash_tensors(self.tensors())
