"""What a rank has moved to and from the store, kept on its own disk, so that a restart downloads only what it missed.

Nothing here is trusted: all that is read is checked against the run's records. Nothing here is needed either, so a
disk that is full, slow or gone only means a longer download.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import BoundedSemaphore
from typing import IO

import psutil

from farflung.ledger import snapshots, versions
from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.ledger.soundness import fetch_update
from farflung.numerics import deltas
from farflung.numerics.values import FragmentShape, FragmentValues
from farflung.schema import keys
from farflung.schema.errors import FarflungError
from farflung.schema.records import Commit, PayloadRef
from farflung.schema.wire import digest
from farflung.transport.runtime import Jobs

log = logging.getLogger(__name__)

UPDATES_KEPT = 16
"""Of a fragment. Then they are added to its weights, which so are written once in as many rounds."""
BACKLOG = 64
STALE_S = 3 * 86_400


class DiskCache:
    """This one keeps nothing. Any thread may call it."""

    def values(self, head: Commit, shape: FragmentShape) -> tuple[FragmentValues, int] | None:
        """That version, and the bytes that it took to download, if those are fewer than a snapshot's."""
        return None

    def keep_values(self, fragment: int, version: int, values: FragmentValues) -> None:
        pass

    def keep_update(self, commit: Commit, update: bytes, shape: FragmentShape) -> None:
        pass

    def part(self, ref: PayloadRef) -> bytes | None:
        return None

    def keep_part(self, payload: bytes) -> None:
        pass

    def keep_only_parts(self, refs: Collection[PayloadRef]) -> None:
        pass

    def close(self, finished: bool) -> None:
        pass


def open_cache(ledger: Ledger | None, learner: str) -> DiskCache:
    """A run in a directory needs none."""
    chosen = os.environ.get("FARFLUNG_CACHE", "").strip()
    if ledger is None or "://" not in ledger.store.url.removeprefix("file://") or chosen.lower() == "off":
        return DiskCache()
    root = Path(chosen or tempfile.gettempdir()).expanduser() / f"farflung-cache-{os.getuid()}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{root} is another user's")
        if not chosen and _is_in_memory(root):
            raise OSError(f"{root} is in memory")
        for other in root.iterdir():
            with suppress(OSError):  # another rank was first
                if time.time() - other.stat().st_mtime > STALE_S:
                    shutil.rmtree(other)
        return _Folder(ledger, root / f"{ledger.manifest.run}-{learner}@")
    except OSError as error:
        log.info("a restart will download the whole model, unless FARFLUNG_CACHE names a folder on a disk: %s", error)
        return DiskCache()


def _is_in_memory(path: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs"


class _Folder(DiskCache):
    """The ranks of a node share it. It leaves half of the room that the disk had."""

    def __init__(self, ledger: Ledger, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._ledger, self._folder = ledger, folder
        self._least_free = shutil.disk_usage(folder).free // 2
        self._jobs = Jobs(ledger.runtime, "cache", 1, lambda error: log.debug("not cached: %s", error))
        self._backlog = BoundedSemaphore(BACKLOG)

    def _later(self, work: Callable[[], None]) -> None:
        def job() -> None:
            self._backlog.release()
            work()

        if self._backlog.acquire(blocking=False):
            self._jobs.submit(job)

    @contextmanager
    def _writing(self, path: Path, size: int) -> Iterator[IO[bytes]]:
        if shutil.disk_usage(self._folder).free - size < self._least_free:
            raise OSError("the disk has too little room")
        partial_path = path.with_name(f"{path.name}.partial")
        try:
            with partial_path.open("wb") as file:
                yield file
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)

    def _write(self, path: Path, payload: bytes) -> None:
        with self._writing(path, len(payload)) as file:
            file.write(payload)

    def _checked(self, path: Path, ref: PayloadRef | None) -> bytes | None:
        with suppress(OSError):
            if ref and path.stat().st_size == ref.size and digest(payload := path.read_bytes()) == ref.hash:
                return payload
        return None

    def _path(self, fragment: int, version: int, kind: str) -> Path:
        return self._folder / f"{version:012d}.{fragment:04d}.{kind}"

    def _versions(self, fragment: int, kind: str) -> list[int]:
        return sorted(keys.version_of(path.name) or 0 for path in self._folder.glob(f"*.{fragment:04d}.{kind}"))

    def values(self, head: Commit, shape: FragmentShape) -> tuple[FragmentValues, int] | None:
        with suppress(OSError, *UNREADABLE):
            for base in self._versions(head.fragment, "values")[-1:]:
                missed = set(range(base + 1, head.version + 1)) - set(self._versions(head.fragment, "update"))
                if base <= head.version and len(missed) * (head.update.size if head.update else 0) <= 4 * shape.numel:
                    return self._replay(base, head, shape)
        return None

    def _replay(self, base: int, target: Commit, shape: FragmentShape) -> tuple[FragmentValues, int]:
        index, values, downloaded = target.fragment, shape.empty(), 0
        with self._path(index, base, "values").open("rb") as file:
            snapshots.read_tensors(file, "values", values.tensors())
        for version in range(base + 1, target.version + 1):
            commit, path = self._ledger.require_commit(index, version), self._path(index, version, "update")
            if (update := self._checked(path, commit.update)) is None:
                update = fetch_update(self._ledger, commit)
                downloaded += len(update)
                self._later(partial(self._write, path, update))
            deltas.apply(update, shape, values)
        versions.check_values(values, target)
        return values, downloaded

    def keep_values(self, fragment: int, version: int, values: FragmentValues) -> None:
        path, tensors = self._path(fragment, version, "values"), values.tensors()
        with suppress(OSError):
            for old in self._folder.glob(f"*.{fragment:04d}.*"):
                old.unlink(missing_ok=True)
            with self._writing(path, sum(tensor.nbytes for tensor in tensors)) as file:
                snapshots.write_tensors(file, "values", tensors)

    def keep_update(self, commit: Commit, update: bytes, shape: FragmentShape) -> None:
        self._later(partial(self._keep_update, commit, update, shape))

    def _keep_update(self, commit: Commit, update: bytes, shape: FragmentShape) -> None:
        index = commit.fragment
        for base in self._versions(index, "values")[-1:]:
            self._write(self._path(index, commit.version, "update"), update)
            # Fragments take turns, so that they are not all written at once.
            if (commit.version + index) % UPDATES_KEPT == 0 and commit.version > base:
                try:
                    self.keep_values(index, commit.version, self._replay(base, commit, shape)[0])
                except FarflungError:  # or every later turn would download the same again
                    self._path(index, base, "values").unlink()

    def part(self, ref: PayloadRef) -> bytes | None:
        return self._checked(self._folder / f"{ref.hash}.part", ref) if ref.hash.isalnum() else None

    def keep_part(self, payload: bytes) -> None:
        with suppress(OSError):
            self._write(self._folder / f"{digest(payload)}.part", payload)

    def keep_only_parts(self, refs: Collection[PayloadRef]) -> None:
        wanted = {ref.hash for ref in refs}
        with suppress(OSError):
            for path in self._folder.glob("*.part"):
                if path.stem not in wanted:
                    path.unlink(missing_ok=True)

    def close(self, finished: bool) -> None:
        self._jobs.stop(0.25)
        if finished:
            shutil.rmtree(self._folder, ignore_errors=True)
