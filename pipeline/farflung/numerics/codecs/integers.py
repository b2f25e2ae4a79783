"""Codecs that quantise each value to a few bits.

A quantised value is a small integer times its block's bf16 scale. That product is exact in fp32, so adding it to
a tensor gives the same bits on any device, with or without fused multiply-add.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from farflung.numerics import kernels
from farflung.numerics.codecs.interface import TINY, Codec, Planes, Rows, Term, from_plane, to_plane
from farflung.schema.layout import BLOCK


class Integers(Codec):
    """Symmetric two's-complement codes, so that zero is exact.

    A chunk is cut into as many equal stretches as a byte holds codes. The first stretch takes the top bits of
    each byte, the second the next bits, and so on, which keeps packing and unpacking contiguous.
    """

    step = shrink = 0.0
    """Those of a dead zone."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self._per_byte = 8 // bits
        self._top = (1 << (bits - 1)) - 1
        mask = (0xFF << (8 - bits)) & 0xFF
        self._mask = int.from_bytes(bytes([mask] * 4), signed=True)

    @property
    def reproducible(self) -> bool:
        """Whether every machine chooses the same scales. Those of plain int2 are floating-point sums."""
        return self._top > 1 or self.step > 0

    def sizes(self, numel: int) -> tuple[int, ...]:
        return numel // self._per_byte, 2 * numel // BLOCK

    def _scales(self, rows: Tensor, scratch: Tensor) -> Tensor:
        magnitudes = torch.abs(rows, out=scratch)
        if self._top > 1:
            scales = magnitudes.amax(dim=1, keepdim=True).div_(self._top)
        else:
            # With three levels, the largest value would round nearly all others to zero. This ratio is within 3%
            # of the best step for Gaussian values, and exact for a block that is constant or has one value.
            total = magnitudes.sum(dim=1, keepdim=True).clamp_(min=TINY)
            scales = torch.linalg.vector_norm(rows, dim=1, keepdim=True).square_().div_(total)
        scales = torch.threshold_(scales.nan_to_num_(torch.inf, torch.inf), TINY, 0.0)
        scales.view(torch.int32).add_(0xFFFF).bitwise_and_(-0x10000)  # up to the next bf16, so that no code overflows
        return scales

    def encode(self, values: Tensor, scratch: Tensor) -> Planes:
        rows, codes = values.view(-1, BLOCK), scratch.view(-1, BLOCK)
        scales = self._scales(rows, codes)
        torch.mul(rows, scales.reciprocal().nan_to_num_(posinf=0.0), out=codes)
        if self.shrink:
            codes.sub_(rows.sign(), alpha=self.shrink)
        codes.round_().clamp_(-self._top, self._top)
        rows.addcmul_(codes, scales, value=-1)
        stretches = scratch.to(torch.int8).view(torch.int32).view(self._per_byte, -1)
        packed = stretches.bitwise_left_shift_(8 - self.bits).bitwise_and_(self._mask)[0]
        for number in range(1, self._per_byte):
            shift = number * self.bits
            # The shift copies the sign bit into the top byte, which the mask removes again.
            packed.bitwise_or_(stretches[number].bitwise_right_shift_(shift).bitwise_and_(self._low_mask(shift)))
        # The scales' high bytes hardly vary, and compress far better apart from the low ones.
        return to_plane(packed), to_plane(scales.to(torch.bfloat16).view(torch.uint8).t().reshape(-1))

    def _low_mask(self, shift: int) -> int:
        return (self._mask & 0xFFFFFFFF) >> shift

    def expand(self, planes: Planes, scratch: Tensor) -> tuple[Tensor, Tensor | None]:
        packed, stretches = from_plane(planes[0], scratch.device).view(torch.int32), scratch.view(self._per_byte, -1)
        for number in range(self._per_byte):
            # Left in the top bits of its byte, a code reads as itself times a power of two, sign included.
            shifted = packed << (number * self.bits) if number else packed
            stretches[number].copy_((shifted & self._mask).view(torch.int8))
        low, high = from_plane(planes[1], scratch.device).view(2, -1, 1).to(torch.int32)
        scales = low.add_(high, alpha=256).bitwise_left_shift_(16).view(torch.float32).abs_()
        return scratch.view(-1, BLOCK), torch.threshold_(scales, TINY, 0.0).mul_(2.0 ** (self.bits - 8))

    def to_rows(self, planes: Planes, numel: int) -> list[Rows]:
        """A byte for each code, which stands in its top bits. The lower ones are left over from its neighbours."""
        packed = np.frombuffer(planes[0], np.uint64)
        codes = np.empty((self._per_byte, len(packed)), np.uint64)
        for number in range(self._per_byte):
            np.left_shift(packed, number * self.bits, out=codes[number])
        return [codes.view(np.uint8).reshape(-1, BLOCK), np.frombuffer(planes[1], np.uint8).reshape(2, -1).T]

    def from_rows(self, rows: Sequence[Rows]) -> Planes:
        mask = np.uint64((self._mask & 0xFF) * 0x0101010101010101)
        packed, *others = rows[0].reshape(self._per_byte, -1).view(np.uint64) & mask
        for number, stretch in enumerate(others, 1):
            packed |= stretch >> np.uint64(number * self.bits)
        return packed.tobytes(), rows[1].T.tobytes()


class Compiled(Integers):
    """The same through the kernels, where there are any for the tensors. What does not fit is PyTorch's to refuse."""

    def _fit(self, planes: Planes, numel: int) -> bool:
        return len(planes) == 2 and (len(planes[0]), len(planes[1])) == self.sizes(numel) and not numel % BLOCK

    def encode(self, values: Tensor, scratch: Tensor) -> Planes:
        numel = values.numel()
        if numel % BLOCK or not (library := kernels.serving(values)):
            return super().encode(values, scratch)
        planes = [ctypes.create_string_buffer(size) for size in self.sizes(numel)]
        library.encode(values.data_ptr(), numel, self.bits, *planes, self.step, self.shrink)
        return [plane.raw for plane in planes]

    def squares(self, planes: Planes, out: Tensor, scratch: Tensor) -> None:
        numel = out.numel() * BLOCK
        if self._fit(planes, numel) and (library := kernels.serving(out)):
            library.squares(out.data_ptr(), numel, self.bits, *planes)
        else:
            super().squares(planes, out, scratch)

    def add(self, terms: Sequence[Term], target: Tensor, scratch: Tensor, sign: int = 1) -> None:
        numel, columns = target.numel(), [factors for _, factors in terms if factors is not None]
        fit = all(self._fit(planes, numel) for planes, _ in terms) and all(c.numel() * BLOCK == numel for c in columns)
        if fit and (library := kernels.serving(target, *columns)):
            table = [entry for planes, f in terms for entry in (*planes, None if f is None else f.data_ptr())]
            library.add(target.data_ptr(), numel, self.bits, kernels.pointers(table), len(terms), sign)
        else:
            super().add(terms, target, scratch, sign)
