"""A checksum of a fragment's parameters that ranks can work out in parts. Commit records store it, so it stays.

The hash needs all the values in order. This is a sum over the blocks, so each rank adds up those that it holds.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from farflung.numerics import kernels
from farflung.schema.layout import BLOCK

MODULUS = 1 << 64
_STRETCH_BLOCKS = 1 << 13


def _mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One to one, and every bit of a word reaches every other."""
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        words *= np.uint64(factor)
        words ^= words >> np.uint64(32)
    return words


_WEIGHTS = (_mix(np.arange(1, BLOCK + 1, dtype=np.uint64)) | np.uint64(1)).astype(np.uint32)


def _block_sums(values: Tensor) -> NDArray[np.uint64]:
    if library := kernels.serving(values):
        sums = np.empty(len(values) // BLOCK, dtype=np.uint64)
        library.block_sums(values.data_ptr(), len(values), _WEIGHTS.ctypes.data, sums.ctypes.data)
        return sums
    return values.numpy().view(np.uint32).reshape(-1, BLOCK).astype(np.uint64) @ _WEIGHTS.astype(np.uint64)


def checksum(parameters: Tensor, blocks: NDArray[np.int64] | None = None) -> int:
    """`blocks` says where in the fragment each block of `parameters` lies. By default they are all of it."""
    total = 0
    for first in range(0, len(parameters) // BLOCK, _STRETCH_BLOCKS):
        sums = _block_sums(parameters[first * BLOCK : (first + _STRETCH_BLOCKS) * BLOCK])
        places = np.arange(first, first + len(sums)) if blocks is None else blocks[first : first + len(sums)]
        total += int(_mix(sums + _mix(places.astype(np.uint64))).sum())
    return total % MODULUS
