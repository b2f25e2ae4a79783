"""Dealing a payload's blocks out to ranks, and joining theirs into one. The codes are moved, and never decoded.

Each block has its own scale, so a joined payload is the very one that a single rank would have made.
`owners` has the rank of each block. The buffers are in the share of the `io_rank`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from farflung.numerics.codecs.interface import CHUNK, Rows
from farflung.numerics.deltas import DeltaReader, DeltaWriter, chunks, new_scratch
from farflung.numerics.values import FragmentShape
from farflung.schema.layout import BLOCK

Owners = NDArray[np.uint16]
_CHUNK_BLOCKS = CHUNK // BLOCK
_FEW_RUNS = 8


def _by_rank(owners: Owners) -> Iterator[tuple[int, Any, int]]:
    """For one chunk: a rank, some of its blocks as an index, and how many those are."""
    edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(owners)]
    if len(edges) <= _FEW_RUNS:
        yield from ((int(owners[a]), slice(a, b), b - a) for a, b in itertools.pairwise(edges))
    else:
        yield from ((int(r), index := np.flatnonzero(owners == r), len(index)) for r in np.unique(owners))


def _chunk_owners(owners: Owners) -> Iterator[Owners]:
    return (owners[first : first + _CHUNK_BLOCKS] for first in range(0, len(owners), _CHUNK_BLOCKS))


def _sizes(owners: Owners, ranks: int) -> list[int]:
    return [BLOCK * int(count) for count in np.bincount(owners, minlength=ranks)]


class _Rows:
    """Blocks that have been read or dealt, and not yet taken."""

    def __init__(self) -> None:
        self._parts: list[Sequence[Rows]] = []
        self.count = 0

    def add(self, rows: Sequence[Rows]) -> None:
        self._parts.append(rows)
        self.count += len(rows[0])

    def take(self, count: int) -> list[Rows]:
        rows = self._parts[0] if len(self._parts) == 1 else list(map(np.concatenate, zip(*self._parts, strict=True)))
        self.count -= count
        self._parts = [[array[count:] for array in rows]] if self.count else []
        return [array[:count] for array in rows]


def join(shares: Sequence[bytes], owners: Owners, io_rank: int, shape: FragmentShape, compress: bool = True) -> bytes:
    sizes = _sizes(owners, len(shares))
    readers = [DeltaReader(share, shape.resized(size)) for share, size in zip(shares, sizes, strict=True)]
    ahead = DeltaReader(shares[io_rank], shape.resized(sizes[io_rank]))
    writer = DeltaWriter(ahead.codec_name, shape.numel, ahead.skip_to_buffers(), new_scratch(0), compress)
    unread, waiting, codec = [chunks(size) for size in sizes], [_Rows() for _ in sizes], ahead.codec
    for chunk in _chunk_owners(owners):
        joined: list[Rows] = []
        for rank, index, count in _by_rank(chunk):
            if waiting[rank].count < count:
                numel = (span := next(unread[rank])).stop - span.start
                waiting[rank].add(codec.to_rows(readers[rank].planes(numel), numel))
            rows = waiting[rank].take(count)
            joined = joined or [np.empty((len(chunk), array.shape[1]), np.uint8) for array in rows]
            for target, array in zip(joined, rows, strict=True):
                target[index] = array
        writer.planes(codec.from_rows(joined))
    return writer.finish()


def deal(payload: bytes, owners: Owners, ranks: int, io_rank: int, shape: FragmentShape) -> list[bytes]:
    """Raises `CorruptError` if the payload is malformed."""
    reader, waiting = DeltaReader(payload, shape), [_Rows() for _ in range(ranks)]
    buffers: dict[int, Tensor] = DeltaReader(payload, shape).skip_to_buffers() if shape.buffers else {}
    writers = [
        DeltaWriter(reader.codec_name, size, buffers if rank == io_rank else {}, new_scratch(0), compress=False)
        for rank, size in enumerate(_sizes(owners, ranks))
    ]
    for chunk in _chunk_owners(owners):
        rows = reader.codec.to_rows(reader.planes(len(chunk) * BLOCK), len(chunk) * BLOCK)
        for rank, index, _ in _by_rank(chunk):
            waiting[rank].add([array[index] for array in rows])
            if waiting[rank].count >= _CHUNK_BLOCKS:
                writers[rank].planes(reader.codec.from_rows(waiting[rank].take(_CHUNK_BLOCKS)))
    reader.buffers()
    for writer, rest in zip(writers, waiting, strict=True):
        if rest.count:
            writer.planes(reader.codec.from_rows(rest.take(rest.count)))
    return [writer.finish() for writer in writers]
