"""The compiled kernels against PyTorch, to the bit, since one run may have machines with and without them."""

import os
import struct

import pytest
import torch

from farflung.core.layout import BLOCK, TensorSpec, plan_layout
from farflung.core.records import Recipe
from farflung.numerics import changes, kernels
from farflung.numerics.codecs import CODECS
from farflung.numerics.merge import Source
from farflung.numerics.outer import OuterState
from farflung.numerics.values import Shape, Values

INT4 = CODECS["int4"]
pytestmark = pytest.mark.skipif(
    kernels.library is None and not os.environ.get("CI"), reason="the kernels were not compiled; install a C compiler"
)


def both_ways(monkeypatch, work):
    assert kernels.library is not None
    compiled = work()
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "library", None)
        return compiled, work()


def assert_same_bits(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def wild_values(blocks, seed):
    """Each block has a magnitude of its own, from denormal to huge, and some values are zeros of either sign."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(blocks, BLOCK, generator=generator) * 2.0 ** torch.randint(
        -140, 40, (blocks, 1), generator=generator
    )
    return (values * (torch.rand(blocks, BLOCK, generator=generator) > 0.1)).view(-1)


@pytest.mark.parametrize("blocks", [1, 2, 3, 77, 2048])
def test_the_codec(monkeypatch, blocks):
    def work():
        values, scratch, factors = wild_values(blocks, 0), torch.empty(blocks * BLOCK), wild_values(blocks, 1)[:blocks]
        planes = INT4.encode(values, scratch)
        targets = [wild_values(blocks, 2) for _ in range(3)]
        INT4.add(planes, targets[0], scratch)
        INT4.add(planes, targets[1], scratch, sign=-1)
        INT4.add(planes, targets[2], scratch, factors.abs().clamp(max=100).view(-1, 1))
        return [*planes, values + 0.0, *targets], INT4.squares(planes, scratch)

    compiled, plain = both_ways(monkeypatch, work)
    assert_same_bits(compiled[0], plain[0])
    torch.testing.assert_close(compiled[1], plain[1], rtol=1e-5, atol=1e-37)


def test_any_bytes_decode_alike(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    planes = [torch.randint(256, (size,), dtype=torch.uint8, generator=generator) for size in INT4.sizes(999 * BLOCK)]
    planes[1][999:] &= 0xBF  # scales up to 2, of either sign

    def work():
        target = wild_values(999, 3)
        INT4.add(planes, target, torch.empty_like(target))
        return [target]

    assert_same_bits(*both_ways(monkeypatch, work))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_in_its_block(monkeypatch, value):
    def work():
        values, scratch = torch.ones(3 * BLOCK).index_fill_(0, torch.tensor(70), value), torch.empty(3 * BLOCK)
        return INT4.squares(INT4.encode(values, scratch), scratch).isfinite().tolist()

    assert both_ways(monkeypatch, work) == ([True, False, True],) * 2


def test_planes_of_another_size_never_reach_a_kernel():
    planes = INT4.encode(torch.ones(BLOCK), torch.empty(BLOCK))
    with pytest.raises(RuntimeError):
        INT4.add(planes, torch.zeros(4 * BLOCK), torch.empty(4 * BLOCK))


def test_outer_steps(monkeypatch):
    spec = TensorSpec(name="w", shape=(77 * BLOCK,), dtype="float32", role="trainable")
    shape = Shape(plan_layout([spec], 1), 0)
    payloads = [changes.encode(wild_values(77, seed), "int4") for seed in range(4)]
    recipe = Recipe(
        outer_lr=0.7, outer_momentum=0.9, coefficients=struct.pack("3f", 0.3, 0.1, 0.7), gains=struct.pack("f", 1.1)
    )

    def work():
        state = OuterState.at_rest(shape, Values(wild_values(77, 9), []))
        for _ in range(3):
            state.replay(recipe, [Source(0, lambda data=data: data, 1) for data in payloads[1:]], payloads[0])
        return [state.values.parameters, state.momentum, state.residual]

    assert_same_bits(*both_ways(monkeypatch, work))
