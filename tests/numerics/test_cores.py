"""A round on several cores comes to the same bits as on one."""

import threading

import pytest
import torch

from farflung.numerics.codecs import CHUNK
from farflung.numerics.cores import Cores
from farflung.numerics.deltas import encode
from farflung.numerics.merge import Source, measure
from farflung.schema.errors import CorruptError
from farflung.schema.frames import DecodedFrames
from farflung.schema.settings import Settings
from farflung.transport import machine
from numerics.fragments import noise, shape_of, state_of, take_step

NUMEL = 13 * CHUNK + 640
BUFFERS = [torch.zeros(5)]
SHAPE = shape_of(5 * CHUNK + 64, 8 * CHUNK + 576, buffers=BUFFERS)
CORES = Cores(3)


@pytest.fixture(scope="module")
def payloads():
    """More than are summed in one pass, in several codecs."""
    codecs = ("int4", "int2", "bf16")
    return 3 * [encode(noise(NUMEL, seed), codec, {0: noise(5, seed)}) for seed, codec in enumerate(codecs)]


def test_a_check_finds_the_same_norms_and_frames(payloads):
    alone, shared = DecodedFrames(), DecodedFrames()
    assert len(CORES.stretches(NUMEL)) == 3
    norms = measure(payloads[0], SHAPE, BUFFERS, alone)
    assert torch.equal(measure(payloads[0], SHAPE, BUFFERS, shared, CORES), norms)
    assert torch.equal(measure(shared, SHAPE, BUFFERS, cores=CORES), norms)
    assert shared == alone


@pytest.mark.parametrize("codec", ["int4", "bf16"])
def test_a_step_and_its_replay_come_to_the_same_bits(payloads, codec):
    alone, shared, follower = (state_of(noise(NUMEL), BUFFERS, SHAPE) for _ in range(3))
    shared.cores = follower.cores = CORES
    expected, step = (take_step(state, Settings(download_codec=codec), payloads) for state in (alone, shared))
    assert (step.update, step.outer_step) == (expected.update, expected.outer_step)
    held = [DecodedFrames() for _ in payloads]
    for payload, frames in zip(payloads, held, strict=True):
        measure(payload, SHAPE, BUFFERS, frames, CORES)
    follower.replay(step.outer_step, [Source(1, lambda f=f: f, 1 / len(held)) for f in held], step.update)
    assert alone.fingerprints() == shared.fingerprints() == follower.fingerprints()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[: len(data) // 2] + bytes(100_000) + data[len(data) // 2 + 100_000 :],
    ],
)
def test_damage_in_any_stretch_is_found(payloads, spoil):
    with pytest.raises(CorruptError):
        measure(spoil(payloads[0]), SHAPE, BUFFERS, DecodedFrames(), CORES)


def test_a_check_is_not_cut_up_while_every_core_has_one():
    with CORES.among_others(NUMEL), CORES.among_others(NUMEL) as second, CORES.among_others(NUMEL) as third:
        assert (len(second), third) == (3, [slice(0, NUMEL)])


def test_calls_run_side_by_side_and_may_share_their_own_work_out():
    together = threading.Barrier(3, timeout=30)

    def call():
        together.wait()
        return sum(CORES.run([lambda: 1] * 5))

    assert CORES.run([call] * 3) == [5, 5, 5]


@pytest.mark.parametrize(("limit", "cores"), [("150000 100000\n", 2), ("max 100000\n", 8), (None, 8)])
def test_a_containers_limit_bounds_the_cores(tmp_path, monkeypatch, limit, cores):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(machine, "CPU_LIMIT", tmp_path / "cpu.max")
    if limit:
        machine.CPU_LIMIT.write_text(limit)
    assert machine.usable_cores() == cores
