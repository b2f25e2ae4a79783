"""Damaged and malformed payloads are refused with our own errors."""

import io
import random
import struct

import msgpack
import pytest
import torch
import zstandard

from farflung.numerics.codecs import CODECS
from farflung.numerics.deltas import encode
from farflung.numerics.merge import measure
from farflung.numerics.tensor_frames import read_tensor, write_tensor
from farflung.schema.errors import CorruptError, NewerFormatError
from farflung.schema.frames import MAGIC, RAW_FRAME_BYTES, Reader, Writer, size_limit
from farflung.schema.wire import FORMAT
from numerics.fragments import noise, shape_of

BUFFERS = [torch.ones(40), torch.zeros(3, dtype=torch.bool)]
SHAPE = shape_of(256, buffers=BUFFERS)
HEADER = {"format": 1, "kind": "change", "codec": "fp32", "numel": 256, "buffers": []}


def sound(codec):
    return encode(noise(256).round(), codec, dict(enumerate(BUFFERS)))


def framed(header, *frames):
    return MAGIC + b"".join(struct.pack("<I", len(frame)) + frame for frame in (msgpack.packb(header), *frames))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.uint8])
@pytest.mark.parametrize("numel", [0, 1, RAW_FRAME_BYTES + 1])
def test_tensors_come_back_exactly_and_within_the_size_limit(dtype, numel):
    tensor, file = (noise(numel).abs() * 50).to(dtype), io.BytesIO()
    write_tensor(Writer(file, "tensors"), tensor)
    assert file.tell() <= size_limit(tensor.nbytes, 1)
    reader = Reader(io.BytesIO(file.getvalue()), "tensors")
    assert torch.equal(read_tensor(reader, torch.empty_like(tensor)), tensor)
    reader.end()


@pytest.mark.parametrize("tensor", [torch.tensor(3.0), torch.arange(8.0)[::2], torch.ones(1).expand(4)])
def test_scalar_and_strided_tensors_survive(tensor):
    file = io.BytesIO()
    write_tensor(Writer(file, "tensors"), tensor)
    strided = torch.zeros(*tensor.shape, 2)[..., 0]
    read_tensor(Reader(io.BytesIO(file.getvalue()), "tensors"), strided)
    assert torch.equal(strided, tensor)


@pytest.mark.parametrize("codec", CODECS)
def test_every_truncation_and_any_excess_is_refused(codec):
    payload = sound(codec)
    for damaged in (payload + b"\0", *(payload[:length] for length in range(len(payload)))):
        with pytest.raises(CorruptError):
            measure(damaged, SHAPE, BUFFERS)


@pytest.mark.parametrize("codec", CODECS)
def test_random_damage_is_refused_or_reads_as_some_other_change(codec):
    rng, payload, refused = random.Random(0), sound(codec), 0
    for _ in range(1000):
        damaged, at = bytearray(payload), rng.randrange(len(payload))
        damaged[at : at + rng.choice([0, 1, 1, 1, 2])] = rng.randbytes(1)
        try:
            norms = measure(bytes(damaged), SHAPE, BUFFERS)
        except (CorruptError, NewerFormatError):
            refused += 1
        else:
            assert norms is None or norms.isfinite().all()
    assert refused > 400


@pytest.mark.parametrize("key", HEADER)
@pytest.mark.parametrize("value", [None, -1, "x", [2], [[0]], {"a": 1}, b"", True])
def test_a_header_of_the_wrong_type_is_refused(key, value):
    with pytest.raises(CorruptError):
        measure(framed(HEADER | {key: value}, bytes(1024)), SHAPE, BUFFERS)


def test_a_later_format_asks_for_an_upgrade():
    assert measure(framed(HEADER, bytes(1024)), SHAPE, BUFFERS).tolist() == [0]
    with pytest.raises(NewerFormatError, match="upgrade"):
        measure(framed(HEADER | {"format": FORMAT + 1}, bytes(1024)), SHAPE, BUFFERS)


@pytest.mark.parametrize("declares_size", [True, False])
def test_a_decompression_bomb_is_refused_unopened(declares_size):
    bomb = zstandard.ZstdCompressor(write_content_size=declares_size).compress(bytes(16 << 20))
    with pytest.raises(CorruptError, match="another size"):
        measure(framed(HEADER, bomb), SHAPE, BUFFERS)


def test_a_frame_that_claims_gigabytes_is_refused_unread():
    with pytest.raises(CorruptError, match="larger than its layout"):
        measure(framed(HEADER) + b"\xff" * 8, SHAPE, BUFFERS)
