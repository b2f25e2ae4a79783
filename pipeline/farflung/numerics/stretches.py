"""Reading and writing a payload in stretches of whole chunks, each on a thread of its own."""

import copy
from collections.abc import Iterator, Sequence

from torch import Tensor

from farflung.numerics.codecs import CHUNK
from farflung.numerics.deltas import DeltaReader, DeltaWriter


def chunks_of(stretch: slice) -> Iterator[slice]:
    return (slice(start, min(stretch.stop, start + CHUNK)) for start in range(stretch.start, stretch.stop, CHUNK))


class StretchReader(DeltaReader):
    def split(self, stretches: Sequence[slice]) -> Sequence[DeltaReader]:
        """A reader for each stretch. Once they have all been read, this one reads the buffers."""
        if len(stretches) == 1:
            return [self]
        parts = [copy.copy(self) for _ in stretches]
        for part, stretch in zip(parts, stretches, strict=True):
            sizes = [size for span in chunks_of(stretch) for size in self.codec.sizes(span.stop - span.start)]
            part._reader = self._reader.split(sizes)
        return parts


class StretchWriter(DeltaWriter):
    """Every frame is compressed alone, so stretches that are written apart join to the same bytes."""

    def __init__(self, codec: str, numel: int, buffers: dict[int, Tensor], scratch: Tensor) -> None:
        super().__init__(codec, numel, buffers, scratch)
        self._header_bytes = self._file.tell()

    def append(self, later: "StretchWriter") -> None:
        """Take over the chunks of the next stretch, which uses its writer up."""
        with later._file as file, file.getbuffer() as written:
            self._file.write(written[later._header_bytes :])
