"""The container of every payload: a magic word, a msgpack header, then length-prefixed frames.

The reader is told each frame's size by the layout, and never takes one from the bytes.
"""

import struct
from collections.abc import Iterator
from typing import IO, Any

import msgpack
import torch
import zstandard
from torch import Tensor

from farflung.core.errors import CorruptError
from farflung.core.wire import FORMAT, check_format, unpack_map
from farflung.numerics.tapes import Tape

MAGIC = b"FARF"
RAW_FRAME_BYTES = 1 << 20
_LENGTH = struct.Struct("<I")
_MAX_HEADER_BYTES = 1 << 20


def size_limit(raw_bytes: int, tensors: int = 0) -> int:
    """The most that a payload holding this much can take."""
    return raw_bytes + raw_bytes // 64 + 32 * tensors + 4096


def as_bytes(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor, and a copy of any other."""
    flat = tensor.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _stretches(tensor: Tensor) -> Iterator[Tensor]:
    data = as_bytes(tensor)
    for start in range(0, len(data), RAW_FRAME_BYTES):
        yield data[start : start + RAW_FRAME_BYTES]


class Writer:
    def __init__(self, file: IO[bytes], kind: str, **header: Any) -> None:
        self._file = file
        # Codes are noise with a skewed distribution: entropy coding gains an eighth, and seeking matches nothing.
        parameters = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
        self._compressor = zstandard.ZstdCompressor(compression_params=parameters)
        file.write(MAGIC)
        self._put(msgpack.packb({"format": FORMAT, "kind": kind, **header}))

    def _put(self, data: Any) -> None:
        self._file.write(_LENGTH.pack(len(data)))
        self._file.write(data)

    def frame(self, raw: bytes | memoryview, compress: bool = True) -> None:
        """One frame of bytes. It is stored as it is unless zstd makes it shorter."""
        packed = self._compressor.compress(raw) if compress else raw
        self._put(packed if len(packed) < len(raw) else raw)

    def tensor(self, tensor: Tensor, compress: bool = True) -> None:
        for stretch in _stretches(tensor):
            self.frame(stretch.cpu().numpy().data, compress)


class Reader:
    def __init__(self, file: IO[bytes], kind: str, record: Tape | None = None) -> None:
        self._file, self._record = file, record
        self._decompressor = zstandard.ZstdDecompressor()
        if file.read(len(MAGIC)) != MAGIC:
            raise CorruptError("it is not a Farflung payload")
        self.header = unpack_map(self._take(_MAX_HEADER_BYTES))
        check_format(self.header.get("format"))
        if self.header.get("kind") != kind:
            raise CorruptError(f"it is not of the kind {kind!r}")
        if record:
            record.header = self.header

    def _take(self, limit: int) -> bytes:
        prefix = self._file.read(_LENGTH.size)
        if len(prefix) < _LENGTH.size:
            raise CorruptError("it is truncated")
        (length,) = _LENGTH.unpack(prefix)
        if length > limit:
            raise CorruptError("a frame is larger than its layout allows")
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
        if self._record:
            self._record.frames.append(data)
        return data

    def tensor(self, out: Tensor) -> Tensor:
        if out.numel() and as_bytes(out).data_ptr() != out.data_ptr():
            return out.copy_(self.tensor(torch.empty(out.shape, dtype=out.dtype, device="cpu")))
        for stretch in _stretches(out):
            stretch.numpy().data[:] = self.frame(len(stretch))
        return out

    def end(self) -> None:
        if self._file.read(1):
            raise CorruptError("it goes on beyond its layout")


class Playback(Reader):
    """Reads a tape that was recorded to its end, against the same layout."""

    def __init__(self, tape: Tape) -> None:
        self.header, self._frames = tape.header, iter(tape.frames)

    def frame(self, size: int) -> bytes:
        return next(self._frames)

    def end(self) -> None:
        """The recording has checked that."""
