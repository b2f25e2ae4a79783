"""The payload of a contribution or an update: coded changes to the parameters, then the buffers that changed."""

import io
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from farflung.numerics.codecs import CHUNK, CODECS, Planes
from farflung.numerics.tensor_frames import read_tensor, write_tensor
from farflung.numerics.values import FragmentShape, FragmentValues
from farflung.schema.errors import CorruptError
from farflung.schema.frames import DecodedFrames, Playback, Reader, Writer


def chunks(numel: int) -> Iterator[slice]:
    return (slice(start, min(numel, start + CHUNK)) for start in range(0, numel, CHUNK))


def new_scratch(numel: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.empty(min(numel, CHUNK), dtype=torch.float32, device=device)


class DeltaWriter:
    def __init__(
        self, codec: str, numel: int, buffers: Mapping[int, Tensor], scratch: Tensor, compress: bool = True
    ) -> None:
        self._codec, self._scratch, self._compress = CODECS[codec], scratch, compress
        self._buffers = buffers
        self._file = io.BytesIO()
        self._writer = Writer(self._file, "change", codec=codec, numel=numel, buffers=sorted(buffers))

    def chunk(self, values: Tensor) -> Planes:
        """Code the next chunk, leaving its quantisation error in `values`."""
        planes = self._codec.encode(values, self._scratch[: len(values)])
        self.planes(planes)
        return planes

    def planes(self, planes: Planes) -> None:
        """The next chunk's, already coded."""
        for plane in planes:
            self._writer.frame(plane, self._compress)

    def finish(self) -> bytes:
        for index in sorted(self._buffers):
            write_tensor(self._writer, self._buffers[index])
        return self._file.getvalue()


def encode(delta: Tensor, codec: str, buffers: Mapping[int, Tensor] | None = None) -> bytes:
    """Code a whole flat change, leaving its quantisation error in it."""
    writer = DeltaWriter(codec, len(delta), buffers or {}, new_scratch(len(delta), delta.device))
    for span in chunks(len(delta)):
        writer.chunk(delta[span])
    return writer.finish()


class DeltaReader:
    """Reads each chunk in turn, and then the buffers."""

    def __init__(
        self, payload: bytes | DecodedFrames, shape: FragmentShape, record: DecodedFrames | None = None
    ) -> None:
        self._reader = (
            Playback(payload) if isinstance(payload, DecodedFrames) else Reader(io.BytesIO(payload), "change", record)
        )
        self._shape = shape
        codec, numel, listed = (self._reader.header.get(key) for key in ("codec", "numel", "buffers"))
        if not isinstance(codec, str) or codec not in CODECS:
            raise CorruptError("its codec is unknown")
        if numel != shape.numel:
            raise CorruptError("it has another number of values than its layout")
        if not isinstance(listed, list) or not all(type(i) is int and 0 <= i < len(shape.buffers) for i in listed):
            raise CorruptError("it names buffers that its layout lacks")
        self._listed: list[int] = sorted(set(listed))
        self.codec, self.codec_name = CODECS[codec], codec

    def planes(self, numel: int) -> Planes:
        """The next chunk's."""
        return [self._reader.frame(size) for size in self.codec.sizes(numel)]

    def skip_to_buffers(self) -> dict[int, Tensor]:
        for span in chunks(self._shape.numel) if self._listed else ():
            self.planes(span.stop - span.start)
        return self.buffers() if self._listed else {}

    def buffers(self) -> dict[int, Tensor]:
        found = {}
        for index in self._listed:
            numel, dtype = self._shape.buffers[index]
            found[index] = read_tensor(self._reader, torch.empty(numel, dtype=dtype, device="cpu"))
        self._reader.end()
        return found


def apply(payload: bytes, shape: FragmentShape, values: FragmentValues) -> None:
    """Add an update to a replica, in place."""
    reader, scratch = DeltaReader(payload, shape), new_scratch(shape.numel, values.parameters.device)
    for span in chunks(shape.numel):
        numel = span.stop - span.start
        reader.codec.add([(reader.planes(numel), None)], values.parameters[span], scratch[:numel])
    values.buffers = with_changed(values.buffers, reader.buffers())


def unpack(payload: bytes, shape: FragmentShape, out: Tensor) -> DeltaReader:
    """Decompress the planes into one vector of bytes, for a device. The returned reader is at the buffers."""
    reader, room, at = DeltaReader(payload, shape), out.numpy().data, 0
    for span in chunks(shape.numel):
        for plane in reader.planes(span.stop - span.start):
            room[at : at + len(plane)] = plane
            at += len(plane)
    return reader


def pack(coded: Tensor, codec: str, numel: int, buffers: Mapping[int, Tensor], compress: bool = True) -> bytes:
    """The other way."""
    writer, room, at = DeltaWriter(codec, numel, buffers, new_scratch(0), compress), coded.numpy().data, 0
    for span in chunks(numel):
        for size in CODECS[codec].sizes(span.stop - span.start):
            writer.planes([room[at : at + size].tobytes()])
            at += size
    return writer.finish()


def fold(payloads: Sequence[bytes], shape: FragmentShape) -> bytes:
    """The sum of some payloads' parameters, at a byte a value."""
    readers = [DeltaReader(payload, shape) for payload in payloads]
    scratch, total = new_scratch(shape.numel), new_scratch(shape.numel)
    writer = DeltaWriter("int8", shape.numel, {}, scratch)
    for span in chunks(shape.numel):
        numel = span.stop - span.start
        total.zero_()
        for reader in readers:
            reader.codec.add([(reader.planes(numel), None)], total[:numel], scratch[:numel])
        writer.chunk(total[:numel])
    return writer.finish()


def with_changed(buffers: list[Tensor], changed: Mapping[int, Tensor]) -> list[Tensor]:
    return [changed.get(index, buffer) for index, buffer in enumerate(buffers)]


def differs(new: Tensor, old: Tensor) -> Tensor:
    """Which entries changed. A NaN that was already there did not."""
    return (new != old) & ~(new.isnan() & old.isnan())
