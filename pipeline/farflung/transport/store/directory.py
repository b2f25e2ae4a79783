"""A store in a directory, for one machine or a shared file system with hard links."""

import errno
import io
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from farflung.schema.errors import AccessError, UnavailableError
from farflung.schema.wire import digest
from farflung.transport.store.interface import Entry, MissingError, Patience, Stamp, Store, check_size

_STAGING = ".staging"


class DirectoryStore(Store):
    def __init__(self, root: Path, patience: Patience) -> None:
        self._root = root.expanduser().absolute()
        super().__init__(str(self._root), patience)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
                raise AccessError(f"cannot use {self.url}: {error.strerror}; give a writable directory") from error
            raise UnavailableError(f"cannot use {self.url}: {error.strerror}; check the disk") from error

    @contextmanager
    def _staged(self, key: str, file: IO[bytes]) -> Iterator[tuple[Path, Path]]:
        """A complete, durable copy beside the store, to be given its name in one step."""
        staged, path = self._root / _STAGING / secrets.token_hex(8), self._root / key
        with self._translated():
            staged.parent.mkdir(parents=True, exist_ok=True)
            try:
                with staged.open("xb") as out:
                    shutil.copyfileobj(file, out, 1 << 20)
                    out.flush()
                    os.fsync(out.fileno())
                path.parent.mkdir(parents=True, exist_ok=True)
                yield staged, path
                _sync_directory(path.parent)
            finally:
                staged.unlink(missing_ok=True)

    def _download(self, key: str, file: IO[bytes], limit: int) -> None:
        with self._translated():
            try:
                source = (self._root / key).open("rb")
            except (FileNotFoundError, IsADirectoryError):
                raise MissingError(key) from None
            with source:
                check_size(key, os.fstat(source.fileno()).st_size, limit)
                shutil.copyfileobj(source, file, 1 << 20)

    def _upload(self, key: str, file: IO[bytes], size: int) -> None:
        with self._staged(key, file) as (staged, path):
            staged.replace(path)

    def _create(self, key: str, data: bytes) -> bool:
        with self._staged(key, io.BytesIO(data)) as (staged, path):
            try:
                os.link(staged, path)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise NotImplementedError("the file system has no hard links") from error
                raise
        return True

    def _exists(self, key: str) -> bool:
        with self._translated():
            return (self._root / key).is_file()

    def _stamp(self, key: str) -> Stamp:
        with self._translated():
            try:
                source = (self._root / key).open("rb")
            except (FileNotFoundError, IsADirectoryError):
                raise MissingError(key) from None
            with source:
                # `cp -a` keeps the time of modification, but nothing can keep the time of the last change of status.
                # That clock ticks every few milliseconds at best, so the start of the content counts too.
                return Stamp(os.fstat(source.fileno()).st_ctime_ns // 10**6 / 1000, digest(source.read(1 << 16)))

    def _entries(self, prefix: str) -> list[Entry]:
        found = []
        with self._translated():
            for folder, folders, names in os.walk(self._root / prefix):
                folders[:] = [name for name in folders if name != _STAGING]
                for name in names:
                    path = Path(folder, name)
                    with suppress(FileNotFoundError):
                        stat = path.stat()
                        found.append(Entry(path.relative_to(self._root).as_posix(), stat.st_size, stat.st_mtime))
        return found

    def _folders(self) -> set[str]:
        with self._translated(), suppress(FileNotFoundError):
            return {path.name for path in self._root.iterdir() if path.is_dir() and not path.is_symlink()} - {_STAGING}
        return set()

    def _delete(self, keys: Sequence[str]) -> None:
        with self._translated():
            for key in keys:
                (self._root / key).unlink(missing_ok=True)
        for folder in {(self._root / key).parent for key in keys} - {self._root}:
            with suppress(OSError):  # not empty; a writer that loses its folder to this tries again
                folder.rmdir()

    def _sweep(self, before: float) -> None:
        self._delete([entry.key for entry in self._entries(f"{_STAGING}/") if entry.modified < before])


def _sync_directory(path: Path) -> None:
    with suppress(OSError):  # not every platform lets a directory be opened
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
