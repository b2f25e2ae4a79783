"""Decompressed payloads that wait on disk for their merge."""

import tempfile
import threading
import weakref
from collections.abc import Callable

from farflung.schema.frames import DecodedFrames

_PAYLOADS_A_FILE = 32


class _File:
    """Has no name, so that a kill leaves nothing behind, and is closed when nobody can read from it any more."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def write(self, frames: DecodedFrames) -> Callable[[], DecodedFrames]:
        header, sizes = frames.header, [len(frame) for frame in frames.frames]
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.writelines(frames.frames)
            self._file.flush()

        def read() -> DecodedFrames:
            with self._lock:
                self._file.seek(start)
                return DecodedFrames(header, [self._file.read(size) for size in sizes])

        return read


class Spool:
    """They share files, since a round of hundreds of learners would run out of descriptors."""

    def __init__(self) -> None:
        self._file: _File | None = None
        self._kept = 0

    def keep(self, frames: DecodedFrames) -> Callable[[], DecodedFrames]:
        """The returned call reads it back. Raises `OSError` if there is no room."""
        self._kept += 1
        file = self._file = self._file if self._file and self._kept % _PAYLOADS_A_FILE else _File()
        return file.write(frames)
