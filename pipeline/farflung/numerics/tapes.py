"""Payloads as they decompressed, kept for a second reading."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_TAPES_A_FILE = 32


@dataclass
class Tape:
    header: dict[str, Any] = field(default_factory=dict)
    frames: list[bytes] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(map(len, self.frames))


class _File:
    """Has no name, so that a kill leaves nothing behind, and is closed when nobody can read from it any more."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def write(self, tape: Tape) -> Callable[[], Tape]:
        header, sizes = tape.header, [len(frame) for frame in tape.frames]
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.writelines(tape.frames)
            self._file.flush()

        def read() -> Tape:
            with self._lock:
                self._file.seek(start)
                return Tape(header, [self._file.read(size) for size in sizes])

        return read


class Spool:
    """Tapes on disk. They share files, since a round of hundreds of learners would run out of descriptors."""

    def __init__(self) -> None:
        self._file: _File | None = None
        self._kept = 0

    def keep(self, tape: Tape) -> Callable[[], Tape]:
        """The returned call reads it back. Raises `OSError` if there is no room."""
        self._kept += 1
        file = self._file = self._file if self._file and self._kept % _TAPES_A_FILE else _File()
        return file.write(tape)
