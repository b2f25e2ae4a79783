"""What each codec promises of a change that goes through it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from farflung.numerics.codecs import CHUNK, CODECS, TINY
from farflung.numerics.deltas import apply, encode
from farflung.numerics.merge import measure
from farflung.numerics.values import FragmentValues
from farflung.schema.layout import BLOCK
from numerics.fragments import noise, shape_of

pytestmark = pytest.mark.parametrize("codec", CODECS)

WORST = {"fp32": 0, "bf16": 2**-8, "int8": 0.504 / 127, "int4": 0.504 / 7, "int2": 1}
WORST |= {"dz2.2": 0.5, "dz0.9": 1.4}
"""The largest error, relative to the largest value of its block."""
LARGEST = 2.0**56


def decoded(payload, numel):
    values = FragmentValues(torch.zeros(numel), [])
    apply(payload, shape_of(numel), values)
    return values.parameters


def round_trip(change, codec):
    error = change.clone()
    return decoded(encode(error, codec), len(change)), error


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(values=st.lists(st.floats(-LARGEST, LARGEST, width=32), min_size=1, max_size=2 * BLOCK))
def test_the_error_is_bounded_and_is_exactly_what_was_not_sent(codec, values):
    change = torch.tensor(values + [0.0] * (2 * BLOCK - len(values)))
    sent, error = round_trip(change, codec)
    assert torch.equal(error, change - sent)
    largest = change.view(-1, BLOCK).abs().amax(dim=1, keepdim=True)
    assert (error.view(-1, BLOCK).abs() <= WORST[codec] * largest + 128 * TINY).all()
    assert not sent[change == 0].any()


@pytest.mark.parametrize("numel", [BLOCK, CHUNK - BLOCK, CHUNK, CHUNK + BLOCK, 2 * CHUNK + 3 * BLOCK])
def test_chunk_boundaries_change_nothing(codec, numel):
    change = noise(numel)
    sent, error = round_trip(change, codec)
    assert torch.equal(error, change - sent)
    assert torch.equal(sent[-BLOCK:], round_trip(change[-BLOCK:], codec)[0])


def test_size_and_precision_on_gaussian_values(codec):
    most_bits, most_error = {
        "fp32": (32.01, 0), "bf16": (16, 0.002), "int8": (8.1, 0.007), "int4": (3.8, 0.11), "int2": (1.8, 0.46),
        "dz2.2": (2.25, 0.29), "dz0.9": (1.0, 0.72),
    }[codec]  # fmt: skip
    error = noise(CHUNK)
    assert 8 * len(encode(error, codec)) / CHUNK <= most_bits
    assert error.norm() / noise(CHUNK).norm() <= most_error


def test_zeros_stay_zero_and_cost_next_to_nothing(codec):
    payload = encode(torch.zeros(CHUNK), codec)
    assert len(payload) < 200 and not decoded(payload, CHUNK).any()


def test_with_error_feedback_the_sum_sent_follows_the_true_sum(codec):
    total, sent, error = torch.zeros(256), torch.zeros(256), torch.zeros(256)
    for seed in range(200):
        change = noise(256, seed) + torch.linspace(-1, 1, 256)
        part, error = round_trip(change + error, codec)
        total, sent = total + change, sent + part
    torch.testing.assert_close(sent + error, total, atol=1e-3, rtol=0)
    assert error.norm() < (2 if CODECS[codec].feedback < 1 else 1) * change.norm()


def test_denormals_are_held_back_by_the_integer_codecs_and_never_lost(codec):
    change = noise(128) * 1e-40
    sent, error = round_trip(change, codec)
    assert torch.equal(sent + error, change)
    assert sent.any() != codec.startswith(("int", "dz"))


def test_values_too_large_to_square_are_caught_by_the_measure(codec):
    assert measure(encode(torch.full((BLOCK,), 3e38), codec), shape_of(BLOCK), []) is None


def test_the_payload_does_not_depend_on_the_thread_count(codec):
    threads, payloads = torch.get_num_threads(), set()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            payloads.add(encode(noise(CHUNK + 640), codec))
    finally:
        torch.set_num_threads(threads)
    assert len(payloads) == 1
