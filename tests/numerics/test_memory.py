"""What keeps a learner's and a synchronizer's memory small."""

import os

import psutil
import pytest
import torch

from farflung.numerics.codecs import CHUNK
from farflung.numerics.deltas import chunks, new_scratch
from farflung.numerics.feedback import Feedback
from farflung.numerics.memory import zeros
from farflung.numerics.spool import Spool
from farflung.schema.frames import DecodedFrames
from farflung.schema.layout import BLOCK
from numerics.fragments import noise


@pytest.mark.parametrize("numel", [1, 1 << 20])
def test_vectors_are_zero_and_their_own(numel):
    one, other = zeros(numel), zeros(numel)
    one.add_(1)
    assert (one.sum(), other.count_nonzero(), one.dtype) == (numel, 0, torch.float32)


def test_feedback_comes_back_to_within_a_hundredth():
    numel = 2 * CHUNK + 3 * BLOCK
    error, feedback, total = noise(numel), Feedback(numel), torch.ones(numel)
    for span in chunks(numel):
        feedback.keep(span, error[span].clone(), new_scratch(span.stop - span.start))
    for span in chunks(numel):
        feedback.add_to(span, total[span], new_scratch(span.stop - span.start))
        assert (total[span] - 1 - error[span]).norm() < 0.01 * error[span].norm()


def test_spooled_tapes_come_back_in_any_order_from_few_files_that_close_after_them():
    process = psutil.Process()
    before, spool = process.num_fds(), Spool()
    tapes = [DecodedFrames({"n": n}, [os.urandom(n * 100), b"", os.urandom(7)]) for n in range(100)]
    reads = [spool.keep(frames) for frames in tapes]
    assert [read() for read in reads[::-1]] == tapes[::-1]
    assert process.num_fds() <= before + 4
    del reads, spool
    assert process.num_fds() <= before
