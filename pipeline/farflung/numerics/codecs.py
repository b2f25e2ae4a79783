"""Codecs for one chunk of fp32 values, on whatever device holds it.

A quantised value is a small integer times its block's bf16 scale. That product is exact in fp32, so adding it to
a tensor gives the same bits on any device, with or without fused multiply-add.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from farflung.core.layout import BLOCK
from farflung.numerics import kernels

CHUNK = 1 << 17
"""Values coded together: 512 KiB in fp32, so that a chunk and its scratch space stay in a core's cache."""

TINY = 2.0**-100
"""Smaller scales become zero, well clear of the denormals on which devices differ."""


Planes = Sequence[bytes]

Term = tuple[Planes, Tensor | None]
"""A coded chunk, and perhaps a column with a factor for each block, none of them negative."""


def _plane(tensor: Tensor) -> bytes:
    return tensor.view(torch.uint8).cpu().numpy().tobytes()


def _tensor(plane: bytes, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(plane), dtype=torch.uint8).to(device)


def block_squares(values: Tensor, out: Tensor) -> None:
    """Each block's sum of squares."""
    if values.numel() == out.numel() * BLOCK and (library := kernels.serving(values, out)):
        library.value_squares(out.data_ptr(), values.numel(), values.data_ptr())
    else:
        torch.linalg.vector_norm(values.view(-1, BLOCK), dim=1, out=out).square_()


class Codec(ABC):
    """Turns a chunk into byte planes and back. `scratch` is an fp32 tensor of the chunk's size, on its device."""

    @abstractmethod
    def sizes(self, numel: int) -> tuple[int, ...]:
        """The bytes in each plane."""

    @abstractmethod
    def encode(self, values: Tensor, scratch: Tensor) -> Planes:
        """The chunk's planes. `values` is left holding what they miss of it: the error to feed back."""

    @abstractmethod
    def expand(self, planes: Planes, scratch: Tensor) -> tuple[Tensor, Tensor | None]:
        """A row of numbers for each block, and the factor by which to multiply each row, if there is one."""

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


class Floats(Codec):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def sizes(self, numel: int) -> tuple[int, ...]:
        return (numel * self._dtype.itemsize,)

    def encode(self, values: Tensor, scratch: Tensor) -> Planes:
        rounded = values.to(self._dtype, copy=True)
        values.sub_(rounded)
        return (_plane(rounded),)

    def expand(self, planes: Planes, scratch: Tensor) -> tuple[Tensor, Tensor | None]:
        return scratch.copy_(_tensor(planes[0], scratch.device).view(self._dtype)).view(-1, BLOCK), None


class Integers(Codec):
    """Symmetric two's-complement codes, so that zero is exact.

    A chunk is cut into as many equal stretches as a byte holds codes. The first stretch takes the top bits of
    each byte, the second the next bits, and so on, which keeps packing and unpacking contiguous.
    """

    def __init__(self, bits: int) -> None:
        self._bits = bits
        self._per_byte = 8 // bits
        self._top = (1 << (bits - 1)) - 1
        mask = (0xFF << (8 - bits)) & 0xFF
        self._mask = int.from_bytes(bytes([mask] * 4), signed=True)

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
        torch.mul(rows, scales.reciprocal().nan_to_num_(posinf=0.0), out=codes).round_()
        if self._top == 1:
            codes.clamp_(-1, 1)
        rows.addcmul_(codes, scales, value=-1)
        stretches = scratch.to(torch.int8).view(torch.int32).view(self._per_byte, -1)
        packed = stretches.bitwise_left_shift_(8 - self._bits).bitwise_and_(self._mask)[0]
        for number in range(1, self._per_byte):
            shift = number * self._bits
            # The shift copies the sign bit into the top byte, which the mask removes again.
            packed.bitwise_or_(stretches[number].bitwise_right_shift_(shift).bitwise_and_(self._low_mask(shift)))
        # The scales' high bytes hardly vary, and compress far better apart from the low ones.
        return _plane(packed), _plane(scales.to(torch.bfloat16).view(torch.uint8).t().reshape(-1))

    def _low_mask(self, shift: int) -> int:
        return (self._mask & 0xFFFFFFFF) >> shift

    def expand(self, planes: Planes, scratch: Tensor) -> tuple[Tensor, Tensor | None]:
        packed, stretches = _tensor(planes[0], scratch.device).view(torch.int32), scratch.view(self._per_byte, -1)
        for number in range(self._per_byte):
            # Left in the top bits of its byte, a code reads as itself times a power of two, sign included.
            shifted = packed << (number * self._bits) if number else packed
            stretches[number].copy_((shifted & self._mask).view(torch.int8))
        low, high = _tensor(planes[1], scratch.device).view(2, -1, 1).to(torch.int32)
        scales = low.add_(high, alpha=256).bitwise_left_shift_(16).view(torch.float32).abs_()
        return scratch.view(-1, BLOCK), torch.threshold_(scales, TINY, 0.0).mul_(2.0 ** (self._bits - 8))


class Compiled(Integers):
    """The same through the kernels, where there are any for the tensors. What does not fit is PyTorch's to refuse."""

    def _fit(self, planes: Planes, numel: int) -> bool:
        return len(planes) == 2 and (len(planes[0]), len(planes[1])) == self.sizes(numel) and not numel % BLOCK

    def encode(self, values: Tensor, scratch: Tensor) -> Planes:
        numel = values.numel()
        if numel % BLOCK or not (library := kernels.serving(values)):
            return super().encode(values, scratch)
        planes = [ctypes.create_string_buffer(size) for size in self.sizes(numel)]
        library.encode(values.data_ptr(), numel, self._bits, *planes)
        return [plane.raw for plane in planes]

    def squares(self, planes: Planes, out: Tensor, scratch: Tensor) -> None:
        numel = out.numel() * BLOCK
        if self._fit(planes, numel) and (library := kernels.serving(out)):
            library.squares(out.data_ptr(), numel, self._bits, *planes)
        else:
            super().squares(planes, out, scratch)

    def add(self, terms: Sequence[Term], target: Tensor, scratch: Tensor, sign: int = 1) -> None:
        numel, columns = target.numel(), [factors for _, factors in terms if factors is not None]
        fit = all(self._fit(planes, numel) for planes, _ in terms) and all(c.numel() * BLOCK == numel for c in columns)
        if fit and (library := kernels.serving(target, *columns)):
            table = [entry for planes, f in terms for entry in (*planes, None if f is None else f.data_ptr())]
            library.add(target.data_ptr(), numel, self._bits, kernels.pointers(table), len(terms), sign)
        else:
            super().add(terms, target, scratch, sign)


CODECS: dict[str, Codec] = {
    "fp32": Floats(torch.float32),
    "bf16": Floats(torch.bfloat16),
    "int8": Compiled(8),
    "int4": Compiled(4),
    "int2": Compiled(2),
}
