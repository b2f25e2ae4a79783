"""The payload of a contribution or an update: coded changes to the parameters, then the buffers that changed."""

import io
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from farflung.core.errors import CorruptError
from farflung.numerics.codecs import CHUNK, CODECS, Planes
from farflung.numerics.frames import Playback, Reader, Writer
from farflung.numerics.tapes import Tape
from farflung.numerics.values import Shape, Values


def chunks(numel: int) -> Iterator[slice]:
    return (slice(start, min(numel, start + CHUNK)) for start in range(0, numel, CHUNK))


def new_scratch(numel: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.empty(min(numel, CHUNK), dtype=torch.float32, device=device)


class ChangeWriter:
    def __init__(self, codec: str, numel: int, buffers: Mapping[int, Tensor], scratch: Tensor) -> None:
        self._codec, self._buffers, self._scratch = CODECS[codec], buffers, scratch
        self._file = io.BytesIO()
        self._writer = Writer(self._file, "change", codec=codec, numel=numel, buffers=sorted(buffers))

    def chunk(self, values: Tensor) -> Planes:
        """Code the next chunk, leaving its quantisation error in `values`."""
        planes = self._codec.encode(values, self._scratch[: len(values)])
        for plane in planes:
            self._writer.frame(plane)
        return planes

    def finish(self) -> bytes:
        for index in sorted(self._buffers):
            self._writer.tensor(self._buffers[index])
        return self._file.getvalue()


def encode(change: Tensor, codec: str, buffers: Mapping[int, Tensor] | None = None) -> bytes:
    """Code a whole flat change, leaving its quantisation error in it."""
    writer = ChangeWriter(codec, len(change), buffers or {}, new_scratch(len(change), change.device))
    for span in chunks(len(change)):
        writer.chunk(change[span])
    return writer.finish()


class ChangeReader:
    """Reads each chunk in turn, and then the buffers."""

    def __init__(self, payload: bytes | Tape, shape: Shape, record: Tape | None = None) -> None:
        self._reader = Playback(payload) if isinstance(payload, Tape) else Reader(io.BytesIO(payload), "change", record)
        self._shape = shape
        codec, numel, listed = (self._reader.header.get(key) for key in ("codec", "numel", "buffers"))
        if not isinstance(codec, str) or codec not in CODECS:
            raise CorruptError("its codec is unknown")
        if numel != shape.numel:
            raise CorruptError("it has another number of values than its layout")
        if not isinstance(listed, list) or not all(type(i) is int and 0 <= i < len(shape.buffers) for i in listed):
            raise CorruptError("it names buffers that its layout lacks")
        self._listed: list[int] = sorted(set(listed))
        self.codec = CODECS[codec]

    def planes(self, numel: int) -> Planes:
        """The next chunk's."""
        return [self._reader.frame(size) for size in self.codec.sizes(numel)]

    def buffers(self) -> dict[int, Tensor]:
        found = {}
        for index in self._listed:
            numel, dtype = self._shape.buffers[index]
            found[index] = self._reader.tensor(torch.empty(numel, dtype=dtype, device="cpu"))
        self._reader.end()
        return found


def apply(payload: bytes, shape: Shape, values: Values) -> None:
    """Add an update to a replica, in place."""
    reader, scratch = ChangeReader(payload, shape), new_scratch(shape.numel, values.parameters.device)
    for span in chunks(shape.numel):
        numel = span.stop - span.start
        reader.codec.add([(reader.planes(numel), None)], values.parameters[span], scratch[:numel])
    values.buffers = with_changed(values.buffers, reader.buffers())


def with_changed(buffers: list[Tensor], changed: Mapping[int, Tensor]) -> list[Tensor]:
    return [changed.get(index, buffer) for index, buffer in enumerate(buffers)]


def differs(new: Tensor, old: Tensor) -> Tensor:
    """Which entries changed. A NaN that was already there did not."""
    return (new != old) & ~(new.isnan() & old.isnan())
