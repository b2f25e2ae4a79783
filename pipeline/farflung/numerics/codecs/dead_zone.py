"""Codecs that send most values as zero, and leave the saving to the entropy coder.

The step follows a block's usual size and not its largest value, and the bin around zero may be wider than the others.
The planes are those of the integer codecs. Two or four codes share a byte, so zstd's Huffman coder, which spends a
whole number of bits on a byte, gets well below one bit a value.
"""

import torch
from torch import Tensor

from farflung.numerics.codecs.integers import Compiled
from farflung.numerics.codecs.interface import TINY

HUGE = 2.0**120


class DeadZone(Compiled):
    """`step` is relative to a block's Σx² / Σ|x|. A value is sent as zero below `threshold` steps, from 0.5 to 1."""

    def __init__(self, bits: int, step: float, threshold: float, feedback: float) -> None:
        super().__init__(bits)
        self.step, self.shrink, self.feedback = step, threshold - 0.5, feedback

    def _scales(self, rows: Tensor, scratch: Tensor) -> Tensor:
        magnitudes = torch.abs(rows, out=scratch)
        largest = magnitudes.amax(dim=1, keepdim=True).nan_to_num_(torch.inf, torch.inf)
        usable = (largest > TINY) & (largest < HUGE)
        # Counted in whole units, the sums are exact. So every machine chooses the same scale.
        unit = torch.where(usable, largest, 1.0).view(torch.int32).bitwise_and_(0x7F800000).view(torch.float32) / 1024
        units = magnitudes.div_(unit).masked_fill_(~usable, 1.0).to(torch.int32)
        scales = units.square().sum(dim=1, keepdim=True).float() / units.sum(dim=1, keepdim=True).float()
        scales.mul_(unit).mul_(self.step)
        if self._top > 1:
            torch.maximum(scales, largest * 0.15625, out=scales)  # so that the largest value is about in reach
        scales.view(torch.int32).add_(0x200000).bitwise_and_(-0x400000)  # two scales an octave cost 3 bits a block
        scales = torch.where(usable, scales, torch.where(largest > TINY, torch.inf, 0.0))
        return torch.threshold_(scales, TINY, 0.0)
