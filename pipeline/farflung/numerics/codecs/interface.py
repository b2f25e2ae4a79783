"""What every codec does with one chunk of fp32 values, on whatever device holds it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farflung.numerics import kernels
from farflung.schema.layout import BLOCK

CHUNK = 1 << 17
"""Values coded together: 512 KiB in fp32, so that a chunk and its scratch space stay in a core's cache."""

TINY = 2.0**-100
"""Smaller scales become zero, well clear of the denormals on which devices differ."""


Planes = Sequence[bytes]

Rows = NDArray[np.uint8]

Term = tuple[Planes, Tensor | None]
"""A coded chunk, and perhaps a column with a factor for each block, none of them negative."""


def to_plane(tensor: Tensor) -> bytes:
    return tensor.view(torch.uint8).cpu().numpy().tobytes()


def from_plane(plane: bytes, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(plane), dtype=torch.uint8).to(device)


def block_squares(values: Tensor, out: Tensor) -> None:
    """Each block's sum of squares."""
    if values.numel() == out.numel() * BLOCK and (library := kernels.serving(values, out)):
        library.value_squares(out.data_ptr(), values.numel(), values.data_ptr())
    else:
        torch.linalg.vector_norm(values.view(-1, BLOCK), dim=1, out=out).square_()


class Codec(ABC):
    """Turns a chunk into byte planes and back. `scratch` is an fp32 tensor of the chunk's size, on its device."""

    feedback = 1.0
    """The share of what it has missed that goes out with the next payload.

    What a coarse codec misses takes several rounds to go out. By then the learners have made that change again, so
    sending all of it overshoots, and the outer momentum adds to that. Outer steps are replayed with this, so a
    released codec must keep its value.
    """

    @abstractmethod
    def sizes(self, numel: int) -> tuple[int, ...]:
        """The bytes in each plane."""

    @abstractmethod
    def encode(self, values: Tensor, scratch: Tensor) -> Planes:
        """The chunk's planes. `values` is left holding what they miss of it: the error to feed back."""

    @abstractmethod
    def expand(self, planes: Planes, scratch: Tensor) -> tuple[Tensor, Tensor | None]:
        """A row of numbers for each block, and the factor by which to multiply each row, if there is one."""

    def fade(self, error: Tensor) -> Tensor:
        """Leaves in `error` the part that is fed back."""
        return error if self.feedback == 1 else error.mul_(self.feedback)

    def to_rows(self, planes: Planes, numel: int) -> list[Rows]:
        """Arrays with a row for each block, by which ranks share a chunk. Override both if blocks are interleaved."""
        return [np.frombuffer(plane, np.uint8).reshape(numel // BLOCK, -1) for plane in planes]

    def from_rows(self, rows: Sequence[Rows]) -> Planes:
        return [array.tobytes() for array in rows]

    def squares(self, planes: Planes, out: Tensor, scratch: Tensor) -> None:
        """Each block's sum of squares, which is not finite if any of its values is not."""
        rows, scales = self.expand(planes, scratch)
        torch.linalg.vector_norm(rows, dim=1, out=out)
        (out if scales is None else out.mul_(scales.view(-1))).square_()

    def add(self, terms: Sequence[Term], target: Tensor, scratch: Tensor, sign: int = 1) -> None:
        """Add each term in turn to `target`, or subtract it."""
        for planes, factors in terms:
            rows, scales = self.expand(planes, scratch)
            if scales is None:
                target.view(-1, BLOCK).add_(rows if factors is None else rows.mul_(factors), alpha=sign)
                continue
            if factors is not None:
                # Cut to 16 significant bits, the factor's product with an 8-bit code is exact.
                torch.threshold_(scales.mul_(factors), TINY / 256, 0.0).view(torch.int32).bitwise_and_(-256)
            target.view(-1, BLOCK).addcmul_(rows, scales, value=sign)
