"""The container of every payload: a magic word, a msgpack header, then length-prefixed frames.

The reader is told each frame's size by the layout, and never takes one from the bytes.
"""

import copy
import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

import msgpack
import zstandard

from farflung.schema.errors import CorruptError
from farflung.schema.wire import check_format, unpack_map

MAGIC = b"FARF"
PAYLOAD_FORMAT = 1
"""Payloads have not changed since this format."""
RAW_FRAME_BYTES = 1 << 20
_LENGTH = struct.Struct("<I")
_MAX_HEADER_BYTES = 1 << 20


def size_limit(raw_bytes: int, tensors: int = 0) -> int:
    """The most that a payload holding this much can take."""
    return raw_bytes + raw_bytes // 64 + 32 * tensors + 4096


@dataclass
class DecodedFrames:
    """A payload as it decompressed, kept for a second reading."""

    header: dict[str, Any] = field(default_factory=dict)
    frames: list[bytes] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(map(len, self.frames))


class Writer:
    def __init__(self, file: IO[bytes], kind: str, **header: Any) -> None:
        self._file = file
        # Codes are noise with a skewed distribution: entropy coding gains an eighth, and seeking matches nothing.
        parameters = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
        self._compressor = zstandard.ZstdCompressor(compression_params=parameters)
        file.write(MAGIC)
        self._put(msgpack.packb({"format": PAYLOAD_FORMAT, "kind": kind, **header}))

    def _put(self, data: Any) -> None:
        self._file.write(_LENGTH.pack(len(data)))
        self._file.write(data)

    def frame(self, raw: bytes | memoryview, compress: bool = True) -> None:
        """One frame of bytes. It is stored as it is unless zstd makes it shorter."""
        packed = self._compressor.compress(raw) if compress else raw
        self._put(packed if len(packed) < len(raw) else raw)


class Reader:
    def __init__(self, file: IO[bytes], kind: str, record: DecodedFrames | None = None) -> None:
        self._file, self._record = file, record
        self._slots: Iterator[int] | None = None
        """In a reader that was split off, the places of its frames in the record."""
        self._decompressor = zstandard.ZstdDecompressor()
        if file.read(len(MAGIC)) != MAGIC:
            raise CorruptError("it is not a Farflung payload")
        self.header = unpack_map(self._take(_MAX_HEADER_BYTES))
        check_format(self.header.get("format"))
        if self.header.get("kind") != kind:
            raise CorruptError(f"it is not of the kind {kind!r}")
        if record:
            record.header = self.header

    def _length(self, limit: int) -> int:
        prefix = self._file.read(_LENGTH.size)
        if len(prefix) < _LENGTH.size:
            raise CorruptError("it is truncated")
        (length,) = _LENGTH.unpack(prefix)
        if length > limit:
            raise CorruptError("a frame is larger than its layout allows")
        return int(length)

    def _take(self, limit: int) -> bytes:
        length = self._length(limit)
        data = self._file.read(length)
        if len(data) < length:
            raise CorruptError("it is truncated")
        return data

    def frame(self, size: int) -> bytes:
        """The next frame, which must come to `size` bytes."""
        data = self._take(size)
        if len(data) < size:
            try:
                if zstandard.frame_content_size(data) != size:
                    raise CorruptError("a frame decompresses to another size than its layout's")
                data = self._decompressor.decompress(data, allow_extra_data=False)
            except zstandard.ZstdError as error:
                raise CorruptError("a frame does not decompress") from error
        if self._record and self._slots:
            self._record.frames[next(self._slots)] = data
        elif self._record:
            self._record.frames.append(data)
        return data

    def split(self, sizes: Sequence[int]) -> "Reader":
        """Pass over the next frames, and return a reader of them for another thread. Only for a payload in memory."""
        assert isinstance(self._file, io.BytesIO)
        part = copy.copy(self)
        part._file, part._decompressor = io.BytesIO(self._file.getvalue()), zstandard.ZstdDecompressor()  # no copy
        part._file.seek(self._file.tell())
        for size in sizes:
            self._file.seek(self._length(size), io.SEEK_CUR)
        if self._record:
            frames = self._record.frames
            part._slots = iter(range(len(frames), len(frames) + len(sizes)))
            frames.extend([b""] * len(sizes))
        return part

    def end(self) -> None:
        if self._file.read(1):
            raise CorruptError("it goes on beyond its layout")


class Playback(Reader):
    """Reads frames that were recorded to their end, against the same layout."""

    def __init__(self, frames: DecodedFrames) -> None:
        self.header, self._frames = frames.header, iter(frames.frames)

    def frame(self, size: int) -> bytes:
        return next(self._frames)

    def split(self, sizes: Sequence[int]) -> Reader:
        return Playback(DecodedFrames(self.header, list(islice(self._frames, len(sizes)))))

    def end(self) -> None:
        """The recording has checked that."""
