import numpy as np
import pytest
import torch

from farflung.numerics import kernels
from farflung.numerics.checksums import MODULUS, checksum

VALUES = torch.arange(64 * 9000, dtype=torch.float32) / 7


@pytest.mark.parametrize("compiled", [True, False])
def test_the_stored_value_is_the_same_with_and_without_the_kernels(monkeypatch, compiled):
    monkeypatch.setattr(kernels, "library", kernels.library if compiled else None)
    assert checksum(VALUES) == 76953185613315905


def test_parts_add_up_to_the_whole():
    blocks = VALUES.view(-1, 64)
    parts = (checksum(blocks[rank::3].flatten(), np.arange(len(blocks))[rank::3]) for rank in range(3))
    assert sum(parts) % MODULUS == checksum(VALUES)


def test_flipped_signs_and_swapped_values_or_blocks_change_it():
    signs, values, blocks = VALUES.clone(), VALUES.clone(), VALUES.clone().view(-1, 64)
    signs[1:3] *= -1
    values[[1, 2]], blocks[[1, 2]] = values[[2, 1]], blocks[[2, 1]]
    assert len({checksum(one.flatten()) for one in (VALUES, signs, values, blocks)}) == 4
