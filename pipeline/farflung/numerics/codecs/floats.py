"""Codecs that round each value to a floating-point type."""

import torch
from torch import Tensor

from farflung.numerics.codecs.interface import Codec, Planes, from_plane, to_plane
from farflung.schema.layout import BLOCK


class Floats(Codec):
    def __init__(self, dtype: str) -> None:
        self._dtype: torch.dtype = getattr(torch, dtype)

    def sizes(self, numel: int) -> tuple[int, ...]:
        return (numel * self._dtype.itemsize,)

    def encode(self, values: Tensor, scratch: Tensor) -> Planes:
        rounded = values.to(self._dtype, copy=True)
        values.sub_(rounded)
        return (to_plane(rounded),)

    def expand(self, planes: Planes, scratch: Tensor) -> tuple[Tensor, Tensor | None]:
        return scratch.copy_(from_plane(planes[0], scratch.device).view(self._dtype)).view(-1, BLOCK), None
