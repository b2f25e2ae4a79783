"""Snapshots: a fragment's values and its outer state, as two objects, since learners need only the first."""

from collections.abc import Callable, Sequence
from typing import IO

from torch import Tensor

from farflung.ledger.ledger import Ledger
from farflung.ledger.soundness import scratch_file, snapshot_key
from farflung.numerics.outer import OuterState
from farflung.numerics.outer_optimizers import OUTER_OPTIMIZERS, OuterOptimizer
from farflung.numerics.tensor_frames import read_tensor, write_tensor
from farflung.numerics.values import FragmentShape, FragmentValues, hash_tensors, named_dtype
from farflung.schema import keys
from farflung.schema.errors import CorruptError
from farflung.schema.frames import Reader, Writer, size_limit
from farflung.schema.records import Commit


def write_tensors(file: IO[bytes], part: str, tensors: Sequence[Tensor]) -> IO[bytes]:
    writer = Writer(file, part)
    for tensor in tensors:
        write_tensor(writer, tensor, compress=False)  # zstd saves 8% of fp32, which does not pay for its time
    return file


def read_tensors(file: IO[bytes], part: str, out: Sequence[Tensor]) -> None:
    reader = Reader(file, part)
    for tensor in out:
        read_tensor(reader, tensor)
    reader.end()


class Spooled:
    """A snapshot in temporary files, so that the state can move on while it uploads, with no copy in memory."""

    def __init__(self, values: FragmentValues, outer: Sequence[Tensor] = ()) -> None:
        # The values go last, and so stand for the whole.
        self._files = {"outer": write_tensors(scratch_file(), "outer", outer)} if outer else {}
        self._files["values"] = write_tensors(scratch_file(), "values", values.tensors())

    @classmethod
    def of(cls, state: OuterState) -> "Spooled":
        return cls(state.values, state.outer_tensors())

    def upload(self, ledger: Ledger, fragment: int, version: int, nonce: str) -> None:
        self.send(ledger.upload, fragment, version, nonce)

    def send(self, put: Callable[[str, IO[bytes]], None], fragment: int, version: int, nonce: str) -> None:
        try:
            for part, file in self._files.items():
                put(keys.snapshot(fragment, version, nonce, part), file)
        finally:
            for file in self._files.values():
                file.close()


def _read(ledger: Ledger, commit: Commit, part: str, out: Sequence[Tensor], expected: str) -> None:
    key = snapshot_key(commit, part)

    def read() -> None:
        with scratch_file() as file:
            ledger.store.download(key, file, size_limit(sum(tensor.nbytes for tensor in out), len(out)))
            read_tensors(file, part, out)
        if hash_tensors(out) != expected:
            raise CorruptError("its hash is not the one in its commit record")

    ledger.read_payload(key, read)


def read_values(ledger: Ledger, commit: Commit, shape: FragmentShape) -> FragmentValues:
    values = shape.empty()
    _read(ledger, commit, "values", values.tensors(), commit.hash)
    return values


def read_outer(ledger: Ledger, commit: Commit, shape: FragmentShape) -> OuterState:
    values, dtype = read_values(ledger, commit, shape), named_dtype(ledger.manifest.outer_dtype)
    state = OuterState.at_rest(shape, values, _optimizer(ledger), dtype)
    if commit.version or commit.outer_hash:
        _read(ledger, commit, "outer", state.outer_tensors(), commit.outer_hash)
    return state


def _optimizer(ledger: Ledger) -> OuterOptimizer:
    return OUTER_OPTIMIZERS[ledger.manifest.settings.outer_optimizer]
