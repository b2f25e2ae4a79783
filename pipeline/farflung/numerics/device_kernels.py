"""The integer codecs, the pseudo-gradient and the carry as Triton kernels. Importing this needs Triton.

Every result equals the CPU's to the bit. So no multiplication is fused with an addition, divisions round to nearest,
and sums are of integers. A *coded* vector holds the planes of each chunk in turn, as `deltas.unpack` lays them out.
*Forms* are the bytes of `PseudoGradientEncoder.forms`, one for each block.
"""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from farflung.numerics.codecs import interface
from farflung.numerics.codecs.integers import Integers
from farflung.schema import layout

TILE = 2048
"""The values that one program works on."""
OPTIONS = {"enable_fp_fusion": False}

BLOCK, CHUNK = tl.constexpr(layout.BLOCK), tl.constexpr(interface.CHUNK)
# As integers, magnitudes keep their order, and a NaN is above them all.
TINY_BITS, HUGE_BITS, INFINITY_BITS = (tl.constexpr((127 + exponent) << 23) for exponent in (-100, 120, 128))
ROUNDER, ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
"""Adding this rounds to an integer, and leaves that in the low bits."""

kernel = triton.jit(do_not_specialize=["numel"])


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _tile(TILE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit
def _chunk(place: tl.tensor, numel: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Of the chunk that holds a value: where it begins in a coded vector, and how many values it has."""
    chunk = place // CHUNK
    size = tl.maximum(tl.minimum(numel - chunk * CHUNK, CHUNK), BLOCK)  # even beyond the end, it may be divided by
    return chunk * (CHUNK * BITS // 8 + 2 * CHUNK // BLOCK), size


@triton.jit
def _scale_bytes(place: tl.tensor, numel: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Where the low and the high byte of a value's scale lie."""
    start, size = _chunk(place, numel, BITS)
    low = start + size * BITS // 8 + place % CHUNK // BLOCK
    return low, low + size // BLOCK


@triton.jit
def _scale(coded: tl.tensor, place: tl.tensor, inside: tl.tensor, numel: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    low_at, high_at = _scale_bytes(place, numel, BITS)
    low = tl.load(coded + low_at, inside, 0).to(tl.int32)
    high = tl.load(coded + high_at, inside, 0).to(tl.int32) & 0x7F
    bits = (high << 24) | (low << 16)
    return _float(tl.where(bits > TINY_BITS, bits, 0))


@triton.jit
def _dead_zone_scale(magnitudes: tl.tensor, largest: tl.tensor, BITS: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """As `DeadZone._scales`, in bits."""
    usable = (largest > TINY_BITS) & (largest < HUGE_BITS)
    unit = tl.where(usable, _float(largest & INFINITY_BITS), 1.0) * (1 / 1024)
    in_units = tl.where(usable[:, None], _float(magnitudes), 1.0) * tl.div_rn(1.0, unit)[:, None]
    units = in_units.to(tl.int32)
    ratio = tl.div_rn(tl.sum(units * units, 1).to(tl.float32), tl.sum(units, 1).to(tl.float32))
    scale = ratio * unit * STEP
    if BITS > 2:
        scale = tl.maximum(scale, _float(largest) * 0.15625)
    return tl.where(usable, (_bits(scale) + 0x200000) & -0x400000, tl.where(largest > TINY_BITS, INFINITY_BITS, 0))


@kernel
def choose_scales(
    values: tl.tensor, coded: tl.tensor, numel: tl.tensor, BITS: tl.constexpr, STEP: tl.constexpr, TILE: tl.constexpr
) -> None:
    first = _tile(TILE // BLOCK) * BLOCK
    inside = first < numel
    rows = tl.load(values + first[:, None] + tl.arange(0, BLOCK)[None, :], inside[:, None], 0.0)
    magnitudes = _bits(rows) & 0x7FFFFFFF
    largest = tl.max(magnitudes, 1)
    if STEP > 0:
        scale = _dead_zone_scale(magnitudes, largest, BITS, STEP)
    else:
        scale = _bits(tl.div_rn(_float(tl.minimum(largest, INFINITY_BITS)), 2.0 ** (BITS - 1) - 1))
    stored = tl.where(scale > TINY_BITS, scale, 0) + 0xFFFF  # up to the next bf16, so that no code overflows
    low_at, high_at = _scale_bytes(first, numel, BITS)
    tl.store(coded + low_at, ((stored >> 16) & 0xFF).to(tl.uint8), inside)
    tl.store(coded + high_at, (stored >> 24).to(tl.uint8), inside)


@kernel
def quantise(
    values: tl.tensor, coded: tl.tensor, numel: tl.tensor, BITS: tl.constexpr, SHRINK: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Each lane makes one byte, from a value of each of its chunk's stretches."""
    byte = _tile(TILE)
    inside = byte * (8 // BITS) < numel
    within = byte % (CHUNK * BITS // 8)
    first = (byte - within) * (8 // BITS)
    start, size = _chunk(first, numel, BITS)
    packed = tl.full([TILE], 0, tl.int32)
    for stretch in tl.static_range(8 // BITS):
        place = first + stretch * (size * BITS // 8) + within
        value, scale = tl.load(values + place, inside, 0.0), _scale(coded, place, inside, numel, BITS)
        inverse = tl.where(scale > 0, tl.div_rn(1.0, tl.where(scale > 0, scale, 1.0)), 0.0)
        shrunk = value * inverse - tl.where(_bits(value) < 0, -SHRINK, SHRINK)
        code = _bits(shrunk + ROUNDER) - ROUNDER_BITS
        code = tl.minimum(tl.maximum(code, 1 - (1 << (BITS - 1))), (1 << (BITS - 1)) - 1)
        tl.store(values + place, value - code.to(tl.float32) * scale, inside)
        packed = (packed << BITS) | (code & ((1 << BITS) - 1))
    tl.store(coded + start + within, packed.to(tl.uint8), inside)


@kernel
def add_coded(
    target: tl.tensor, coded: tl.tensor, numel: tl.tensor, BITS: tl.constexpr, SIGN: tl.constexpr, TILE: tl.constexpr
) -> None:
    place = _tile(TILE)
    inside = place < numel
    start, size = _chunk(place, numel, BITS)
    within, stretch_size = (place % CHUNK).to(tl.int32), (size * BITS // 8).to(tl.int32)
    byte = tl.load(coded + start + within % stretch_size, inside, 0).to(tl.int32)
    stretch = within // stretch_size % (8 // BITS)
    code = (byte << (24 + stretch * BITS)) >> (32 - BITS)
    change = code.to(tl.float32) * (_scale(coded, place, inside, numel, BITS) * SIGN)
    tl.store(target + place, tl.load(target + place, inside, 0.0) + change, inside)


@triton.jit
def _plus_rounding(value: tl.tensor, exact: tl.tensor, form: tl.tensor) -> tl.tensor:
    """Adds what the model's precision loses of `exact`."""
    bits = _bits(exact)
    bfloat16 = _float((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000)
    held = tl.where(form // BLOCK == 1, bfloat16, exact.to(tl.float16).to(tl.float32))
    return tl.where(form // BLOCK == 0, value, value + (exact - held))


@kernel
def subtract_from(
    weights: tl.tensor, published: tl.tensor, forms: tl.tensor, numel: tl.tensor, TILE: tl.constexpr
) -> None:
    place = _tile(TILE)
    inside = place < numel
    form, exact = tl.load(forms + place // BLOCK, inside, 0).to(tl.int32), tl.load(published + place, inside, 0.0)
    own = tl.load(weights + place, inside & (place % BLOCK <= form % BLOCK), 0.0)
    tl.store(weights + place, exact - _plus_rounding(own, exact, form), inside)


@kernel
def add_rounding(
    drift: tl.tensor, published: tl.tensor, forms: tl.tensor, numel: tl.tensor, TILE: tl.constexpr
) -> None:
    place = _tile(TILE)
    inside = place < numel
    form, moved = tl.load(forms + place // BLOCK, inside, 0).to(tl.int32), tl.load(drift + place, inside, 0.0)
    old = tl.load(published + place, inside, 0.0) - moved
    tl.store(drift + place, _plus_rounding(moved, old, form), inside)


@kernel
def extrapolate(gap: tl.tensor, published: tl.tensor, factor: tl.tensor, numel: tl.tensor, TILE: tl.constexpr) -> None:
    place = _tile(TILE)
    inside = place < numel
    target = tl.load(gap + place, inside, 0.0) * factor + tl.load(published + place, inside, 0.0)
    tl.store(gap + place, target, inside)


def _launch(
    program: Any, vector: Tensor, *others: Tensor | float, lanes: int | None = None, **constants: float
) -> None:
    """On the current stream of the vector's device, which need not be the current one."""
    programs = triton.cdiv(len(vector) if lanes is None else lanes, TILE)
    if programs:
        with torch.cuda.device(vector.device) if vector.is_cuda else nullcontext():
            program[(programs,)](vector, *others, len(vector), TILE=TILE, **constants, **OPTIONS)


def encode(values: Tensor, codec: Integers, coded: Tensor) -> None:
    """Leaves the quantisation error in `values`."""
    _launch(choose_scales, values, coded, BITS=codec.bits, STEP=codec.step)
    _launch(quantise, values, coded, lanes=len(values) * codec.bits // 8, BITS=codec.bits, SHRINK=codec.shrink)


def add(coded: Tensor, codec: Integers, target: Tensor, sign: int = 1) -> None:
    _launch(add_coded, target, coded, BITS=codec.bits, SIGN=float(sign))


def pseudo_gradient(published: Tensor, weights: Tensor, forms: Tensor) -> None:
    """In place of the weights, whose gaps may hold anything."""
    _launch(subtract_from, weights, published, forms)


def round_drift(published: Tensor, drift: Tensor, forms: Tensor) -> None:
    """Lets the drift begin at the old version as the model could hold it."""
    _launch(add_rounding, drift, published, forms)


def carry_target(published: Tensor, gap: Tensor, keep: float) -> None:
    """In place of the gap. See `PseudoGradientEncoder.carry_target`."""
    _launch(extrapolate, gap, published, keep / (1 - keep))
