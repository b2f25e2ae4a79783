"""Checking contributions, and averaging them.

Norms differ in their last bits between machines, so they only ever produce coefficients and gains, which the commit
record stores. All else here is elementwise, in a fixed order, and either unfused or exact.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from farflung.core.layout import BLOCK
from farflung.numerics.changes import ChangeReader, differs, new_scratch
from farflung.numerics.codecs import CHUNK, block_squares
from farflung.numerics.memory import zeros
from farflung.numerics.tapes import Tape
from farflung.numerics.values import Shape

NEGLIGIBLE = 0.01
"""In RDA, the length below which a vector is too short to have a trustworthy direction, relative to the usual."""

_GROUP = 8
_GROUP_BYTES = 64 << 20
_CHUNK_BLOCKS = CHUNK // BLOCK


def measure(payload: bytes, shape: Shape, published: Sequence[Tensor], record: Tape | None = None) -> Tensor | None:
    """The norm of each piece of a contribution; None if it is not finite. Raises `CorruptError` if malformed."""
    reader, scratch = ChangeReader(payload, shape, record), new_scratch(shape.numel)
    squares = torch.empty(shape.numel // BLOCK, dtype=torch.float32, device="cpu")
    for out in squares.split(_CHUNK_BLOCKS):
        numel = out.numel() * BLOCK
        reader.codec.squares(reader.planes(numel), out, scratch if numel == CHUNK else scratch[:numel])
    for index, buffer in reader.buffers().items():
        if buffer.is_floating_point() and (differs(buffer, published[index]) & ~buffer.isfinite()).any():
            return None
    norms = shape.per_piece(squares).sqrt_()
    return norms if norms.isfinite().all() else None


@dataclass(frozen=True)
class Blend:
    """For each piece, the merged change is `gain * sum(coefficient * contribution)`."""

    coefficients: Tensor
    lengths: Tensor
    """The length that RDA gives each piece."""
    radial: Tensor
    """Which pieces take RDA."""
    floors: Tensor

    def gains(self, squares: Tensor, shape: Shape) -> Tensor:
        """`squares` are those of each block of the sum."""
        reached = shape.per_piece(squares).sqrt_()
        # Directions that cancel leave only noise, so the step fades out instead of blowing that up.
        gains = self.lengths / torch.maximum(reached, self.floors)
        return torch.where(self.radial, gains, 1.0).float()


def blend(method: str, shape: Shape, shares: Sequence[float], clips: Sequence[float], norms: Tensor) -> Blend:
    """`norms` has a row for each contribution and a column for each piece."""
    share, clip = (torch.tensor(column, dtype=torch.float64).view(-1, 1) for column in (shares, clips))
    norms = norms * clip
    lengths = (share * norms).sum(dim=0)
    radial = ~shape.embedding & (lengths > 0) & (method == "rda" and len(shares) > 1)
    # Directions are scaled to the mean length, not to 1, which keeps every coefficient between 0 and 100.
    stretch = torch.where(radial, lengths / torch.maximum(norms, NEGLIGIBLE * lengths), 1.0)
    floors = NEGLIGIBLE * (share * norms * stretch).sum(dim=0)
    return Blend((share * clip * stretch).float(), lengths, radial, floors)


@dataclass(frozen=True)
class Source:
    """A contribution that is read only when its turn comes, so that few are in memory at once."""

    size: int
    read: Callable[[], bytes | Tape]
    share: float


def _groups(sources: Sequence[Source]) -> Iterator[range]:
    start = size = 0
    for number, source in enumerate(sources):
        if number > start and (number - start == _GROUP or size + source.size > _GROUP_BYTES):
            yield range(start, number)
            start, size = number, 0
        size += source.size
    yield range(start, len(sources))


@dataclass(frozen=True)
class Sum:
    values: Tensor
    squares: Tensor
    """Of each block, taken while it is in the cache."""
    buffers: dict[int, Tensor]
    """Those that the merge changes."""


def accumulate(sources: Sequence[Source], coefficients: Tensor, shape: Shape, published: Sequence[Tensor]) -> Sum:
    """The contributions times their coefficients."""
    total, scratch, squares = zeros(shape.numel), new_scratch(shape.numel), zeros(shape.numel // BLOCK)
    buffers = _BufferMean(published)
    for group in _groups(sources):
        readers = [ChangeReader(sources[number].read(), shape) for number in group]
        factors = [shape.per_block(coefficients[number]).split(_CHUNK_BLOCKS) for number in group]
        for target, out, *columns in zip(total.split(CHUNK), squares.split(_CHUNK_BLOCKS), *factors, strict=True):
            numel = target.numel()
            for codec, alike in groupby(zip(readers, columns, strict=True), lambda pair: pair[0].codec):
                codec.add([(reader.planes(numel), column) for reader, column in alike], target, scratch[:numel])
            if group.stop == len(sources):
                block_squares(target, out)
        for number, reader in zip(group, readers, strict=True):
            buffers.add(reader.buffers(), sources[number].share)
        del readers, reader  # or the next group would be read beside this one
    return Sum(total, squares, buffers.changed())


class _BufferMean:
    """Floating buffers take the weighted mean of the finite values; others come from the heaviest contributor."""

    def __init__(self, published: Sequence[Tensor]) -> None:
        self._published = published
        self._heaviest: tuple[float, dict[int, Tensor]] = (-1.0, {})
        self._share = 0.0
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, buffers: dict[int, Tensor], share: float) -> None:
        self._share += share
        if share > self._heaviest[0]:
            self._heaviest = (share, buffers)
        for index, buffer in buffers.items():
            if buffer.is_floating_point():
                moved = differs(buffer, self._published[index])
                weighted, shares = self._sums.get(index, (torch.tensor(0.0), torch.tensor(0.0)))
                self._sums[index] = (
                    weighted + torch.where(moved, buffer.double() * share, 0.0),
                    shares + moved.double() * share,
                )

    def changed(self) -> dict[int, Tensor]:
        changed = {index: buffer for index, buffer in self._heaviest[1].items() if not buffer.is_floating_point()}
        for index, (weighted, shares) in self._sums.items():
            old = self._published[index]
            # Those who left an entry alone vote for its published value, unless that is an infinite placeholder.
            rest = torch.where(old.isfinite(), (self._share - shares).clamp_(min=0), 0.0)
            mean = (weighted + old.double().nan_to_num(0.0, 0.0, 0.0) * rest) / (shares + rest)
            changed[index] = torch.where(shares > 0, mean.to(old.dtype), old)
        return changed
