"""Snapshots: a fragment's values and its outer state, as two objects, since learners need only the first."""

import tempfile
from collections.abc import Sequence
from typing import IO

import xxhash
from torch import Tensor

from farflung.core import keys
from farflung.core.errors import CorruptError
from farflung.core.records import Commit
from farflung.ledger.ledger import Ledger, reread
from farflung.numerics.frames import RAW_FRAME_BYTES, Reader, Writer, size_limit
from farflung.numerics.outer import OuterState
from farflung.numerics.values import Shape, Values, hash_tensors


def _scratch_file() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(max_size=RAW_FRAME_BYTES)


def _spool(part: str, tensors: Sequence[Tensor]) -> IO[bytes]:
    file = _scratch_file()
    writer = Writer(file, part)
    for tensor in tensors:
        writer.tensor(tensor, compress=False)  # zstd saves 8% of fp32, which does not pay for its time
    return file


class Spooled:
    """A snapshot in temporary files, so that the state can move on while it uploads, with no copy in memory."""

    def __init__(self, values: Values, outer: Sequence[Tensor] = ()) -> None:
        # The values go last, and so stand for the whole.
        self._files = {"outer": _spool("outer", outer)} if outer else {}
        self._files["values"] = _spool("values", values.tensors())

    @classmethod
    def of(cls, state: OuterState) -> "Spooled":
        return cls(state.values, (state.momentum, state.residual))

    def upload(self, ledger: Ledger, fragment: int, version: int, token: str) -> None:
        try:
            for part, file in self._files.items():
                ledger.store.put(keys.snapshot(fragment, version, token, part), file)
        finally:
            for file in self._files.values():
                file.close()


def _read(ledger: Ledger, commit: Commit, part: str, out: Sequence[Tensor], expected: str) -> None:
    key = keys.snapshot(commit.fragment, commit.version, commit.token, part)

    def read() -> None:
        with _scratch_file() as file:
            ledger.store.download(key, file, size_limit(sum(tensor.nbytes for tensor in out), len(out)))
            reader = Reader(file, part)
            for tensor in out:
                reader.tensor(tensor)
            reader.end()
        if hash_tensors(out) != expected:
            raise CorruptError("its hash is not the one in its commit record")

    reread(key, read)


def read_values(ledger: Ledger, commit: Commit, shape: Shape, pinned: bool = False) -> Values:
    values = shape.empty(pinned)
    _read(ledger, commit, "values", values.tensors(), commit.hash)
    return values


def read_outer(ledger: Ledger, commit: Commit, shape: Shape) -> OuterState:
    state = OuterState.at_rest(shape, read_values(ledger, commit, shape))
    if commit.version:
        _read(ledger, commit, "outer", (state.momentum, state.residual), commit.outer_hash)
    return state


def check(ledger: Ledger, commit: Commit, shape: Shape) -> None:
    """Raise unless the commit's snapshot is whole, holding no more than a frame of it in memory."""
    flat = 4 * shape.numel
    buffers = [numel * dtype.itemsize for numel, dtype in shape.buffers]
    for part, sizes, expected in (("values", [flat, *buffers], commit.hash), ("outer", [flat] * 2, commit.outer_hash)):
        key, hasher = keys.snapshot(commit.fragment, commit.version, commit.token, part), xxhash.xxh3_128()
        with _scratch_file() as file:
            ledger.store.download(key, file, size_limit(sum(sizes), len(sizes)))
            reader = Reader(file, part)
            for size in sizes:
                for start in range(0, size, RAW_FRAME_BYTES):
                    hasher.update(reader.frame(min(RAW_FRAME_BYTES, size - start)))
            reader.end()
        if hasher.hexdigest() != expected:
            raise CorruptError(f"the stored object {key} is damaged: its hash is not the one in its commit record")
