"""Which snapshots exist, and whether a version can be read from them. None of this loads torch."""

import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, TypeVar

import xxhash

from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.schema import keys
from farflung.schema.choices import OUTER_OPTIMIZER_CHOICES
from farflung.schema.errors import CorruptError, FarflungError
from farflung.schema.frames import RAW_FRAME_BYTES, Reader, size_limit
from farflung.schema.records import Commit
from farflung.transport.store.interface import MissingError

T = TypeVar("T")


def scratch_file() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(max_size=RAW_FRAME_BYTES)


def snapshot_key(commit: Commit, part: str) -> str:
    return keys.snapshot(commit.fragment, commit.version, commit.nonce, part)


def snapshot_commits(ledger: Ledger, fragment: int, up_to: int, above: int = -1) -> Iterator[Commit]:
    """The commits that have a stored snapshot, newest first. A rollback that lost its race leaves one that has not."""
    found = {entry.key for entry in ledger.entries(keys.payloads("snapshots", fragment))}
    versions = {version for key in found if (version := keys.version_of(key)) and above < version <= up_to}
    for version in sorted(versions, reverse=True):
        try:
            commit = ledger.require_commit(fragment, version)
        except UNREADABLE:
            continue  # without its record, a snapshot cannot be checked
        if snapshot_key(commit, "values") in found:
            yield commit
    if above < 0:
        yield ledger.require_commit(fragment, 0)


def from_snapshots(
    ledger: Ledger, target: Commit, start: Callable[[Commit], T], advance: Callable[[T, Commit], object]
) -> T:
    """Work forward to `target` from the newest snapshot that can be read."""
    failures: dict[int, FarflungError] = {}
    for snapshot in snapshot_commits(ledger, target.fragment, target.version):
        try:
            state = start(snapshot)
        except UNREADABLE as error:
            failures[snapshot.version] = error
            continue
        for version in range(snapshot.version + 1, target.version + 1):
            try:
                commit = target if version == target.version else ledger.require_commit(target.fragment, version)
                if commit.rollback is not None and failures:  # only its own snapshot leads past a rollback
                    raise failures[max(failures)]
                advance(state, commit)
            except MissingError:
                if version <= max(failures, default=0):  # clean-up took what that snapshot made needless
                    raise failures[max(failures)] from None
                raise
        return state
    raise failures[max(failures)]


def _value_sizes(ledger: Ledger, index: int) -> list[int]:
    """The bytes in a fragment's parameters, and then in each of its buffers."""
    layout = ledger.require_genesis().layout
    fragment = layout.fragments[index]
    return [4 * fragment.numel, *(p.numel * _itemsize(layout.tensors[p.tensor].dtype) for p in fragment.buffers)]


def _itemsize(dtype: str) -> int:
    """From the bits in a name such as float32 or int64. Only bool has none."""
    return int(bits[0]) // 8 if (bits := re.search(r"\d+", dtype)) else 1


def fetch_update(ledger: Ledger, commit: Commit) -> bytes:
    if commit.update is None:
        # A rollback is read from its own snapshot. We come from an older one only if clean-up has deleted that.
        raise MissingError(snapshot_key(commit, "values"))
    sizes = _value_sizes(ledger, commit.fragment)
    return ledger.get(commit.update, size_limit(sum(sizes), len(sizes)))


def check_snapshot(ledger: Ledger, commit: Commit) -> None:
    """Raise unless the commit's snapshot is whole, holding no more than a frame of it in memory."""

    def read(part: str, sizes: list[int], expected: str) -> None:
        hasher = xxhash.xxh3_128()
        with scratch_file() as file:
            ledger.store.download(snapshot_key(commit, part), file, size_limit(sum(sizes), len(sizes)))
            reader = Reader(file, part)
            for size in sizes:
                for start in range(0, size, RAW_FRAME_BYTES):
                    hasher.update(reader.frame(min(RAW_FRAME_BYTES, size - start)))
            reader.end()
        if hasher.hexdigest() != expected:
            raise CorruptError("its hash is not the one in its commit record")

    sizes = _value_sizes(ledger, commit.fragment)
    ledger.read_payload(snapshot_key(commit, "values"), partial(read, "values", sizes, commit.hash))
    if commit.version or commit.outer_hash:
        vectors = OUTER_OPTIMIZER_CHOICES[ledger.manifest.settings.outer_optimizer].state_vectors + 1  # and a residual
        outer = [sizes[0] // 4 * _itemsize(ledger.manifest.outer_dtype)] * vectors
        ledger.read_payload(snapshot_key(commit, "outer"), partial(read, "outer", outer, commit.outer_hash))


def sound_snapshot(ledger: Ledger, target: Commit) -> int:
    """The version of the newest snapshot from which `target` can be read. It reads all that, and keeps none of it."""

    def start(snapshot: Commit) -> int:
        check_snapshot(ledger, snapshot)
        return snapshot.version

    return from_snapshots(ledger, target, start, lambda _, commit: fetch_update(ledger, commit))
