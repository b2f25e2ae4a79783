import numpy as np
import pytest
import torch

from farflung.numerics.codecs import CHUNK, CODECS
from farflung.numerics.dealing import deal, join
from farflung.numerics.deltas import apply, encode
from farflung.numerics.values import FragmentValues
from farflung.schema.errors import CorruptError
from numerics.fragments import shape_of

NUMEL = 3 * CHUNK + 64 * 7
BLOCKS = np.arange(NUMEL // 64)
OWNERS = {"rows": BLOCKS * 3 // len(BLOCKS), "columns": BLOCKS // 5 % 3}


@pytest.mark.parametrize("pattern", OWNERS)
@pytest.mark.parametrize("codec", CODECS)
def test_ranks_make_and_read_the_very_payload_that_one_would(codec, pattern):
    """The last of the four ranks has no blocks."""
    values, owners, shape = torch.randn(NUMEL), OWNERS[pattern].astype(np.uint16), shape_of(NUMEL)
    whole = encode(values.clone(), codec)
    own = [values.view(-1, 64)[torch.from_numpy(OWNERS[pattern] == rank)].flatten() for rank in range(4)]
    assert join([encode(part.clone(), codec) for part in own], owners, 1, shape) == whole
    for part, share in zip(own, deal(whole, owners, 4, 1, shape), strict=True):
        ours, expected = (FragmentValues(torch.zeros(len(part)), []) for _ in range(2))
        apply(share, shape.resized(len(part)), ours)
        apply(encode(part, codec), shape.resized(len(part)), expected)
        assert torch.equal(ours.parameters, expected.parameters)


def test_a_truncated_update_is_not_dealt():
    with pytest.raises(CorruptError, match="truncated"):
        deal(encode(torch.randn(NUMEL), "int4")[:-9], OWNERS["rows"].astype(np.uint16), 3, 0, shape_of(NUMEL))
