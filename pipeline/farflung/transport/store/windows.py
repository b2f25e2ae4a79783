"""Parts of one file that travel side by side, a little at a time, so that none is ever whole in memory."""

import io
import threading
from collections.abc import Iterable
from typing import IO

STEP_BYTES = 1 << 18


class SharedFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def reserve(self, size: int) -> None:
        """So that it does not grow by copies."""
        if size > STEP_BYTES:
            self._file.truncate(size)  # moves a spooled file to disk, but does not lengthen one in memory
            self.write(size - 1, [b"\0"])

    def write(self, start: int, pieces: Iterable[bytes]) -> int:
        """Returns where it ended."""
        for piece in pieces:
            with self._lock:
                self._file.seek(start)
                start += self._file.write(piece)
        return start

    def body(self, start: int, size: int) -> bytes | IO[bytes]:
        """Of a request. A small one leaves in the same packet as its headers."""
        return self.read(start, size) if size <= STEP_BYTES else _Window(self, start, size)  # type: ignore[return-value]


class _Window(io.IOBase):
    def __init__(self, file: SharedFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        data = self._file.read(self._start + self._at, left if size < 0 else min(size, left))
        self._at += len(data)
        return data
