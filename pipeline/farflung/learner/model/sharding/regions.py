"""Parts of a tensor, as runs of elements in its row-major order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]
Intervals = tuple[tuple[int, int], ...]
_FEW_RUNS = 16


@dataclass(frozen=True, eq=False)
class Runs:
    """Rising, disjoint and never empty. Their elements, one after another, are the runs *packed*."""

    starts: Integers
    stops: Integers

    @classmethod
    def of(cls, starts: Sequence[int] | Integers, stops: Sequence[int] | Integers) -> "Runs":
        """Drops the empty runs, and joins those that touch."""
        low, high = np.asarray(starts, dtype=np.int64), np.asarray(stops, dtype=np.int64)
        low, high = low[low < high], high[low < high]
        apart = low[1:] != high[:-1]
        return cls(np.append(low[:1], low[1:][apart]), np.append(high[:-1][apart], high[-1:]))

    @classmethod
    def span(cls, start: int, stop: int) -> "Runs":
        return cls.of([start], [stop])

    @cached_property
    def numel(self) -> int:
        return int((self.stops - self.starts).sum())

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return (int(self.starts[0]), int(self.stops[-1])) if self.numel else (0, 0)

    def _packed_starts(self) -> Integers:
        lengths = self.stops - self.starts
        starts: Integers = lengths.cumsum() - lengths
        return starts

    def indices(self) -> Integers:
        return np.arange(self.numel) + np.repeat(self.starts - self._packed_starts(), self.stops - self.starts)

    def clipped(self, start: int, stop: int) -> "Runs":
        return Runs.of(np.maximum(self.starts, start), np.minimum(self.stops, stop))

    def portion(self, start: int, stop: int) -> "Runs":
        """The elements from `start` to `stop` of the packed order."""
        shift = self.starts - self._packed_starts()
        return Runs.of(np.maximum(self.starts, start + shift), np.minimum(self.stops, stop + shift))

    def overlap(self, other: "Runs") -> tuple["Runs", "Runs"]:
        """Where the elements that both have lie in our packed order, and in the other's."""
        if self.bounds[0] >= other.bounds[1] or other.bounds[0] >= self.bounds[1]:
            return NOTHING, NOTHING
        first = np.searchsorted(other.stops, self.starts, "right")
        counts = np.searchsorted(other.starts, self.stops) - first
        ours = np.repeat(np.arange(len(counts)), counts)
        theirs = np.arange(len(ours)) + (first - counts.cumsum() + counts)[ours]
        low = np.maximum(self.starts[ours], other.starts[theirs])
        high = np.minimum(self.stops[ours], other.stops[theirs])
        here = (self._packed_starts() - self.starts)[ours]
        there = (other._packed_starts() - other.starts)[theirs]
        return Runs.of(low + here, high + here), Runs.of(low + there, high + there)

    @cached_property
    def _slices(self) -> list[tuple[int, int]]:
        return list(zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    def _index(self, flat: Tensor, origin: int) -> Tensor:
        """Worked out on the device, so that only the runs travel there."""
        described = np.stack([self.starts - self._packed_starts() - origin, self.stops - self.starts])
        shifts, lengths = torch.from_numpy(described).to(flat.device, non_blocking=True)
        index: Tensor = shifts.repeat_interleave(lengths, output_size=self.numel)
        return index.add_(torch.arange(self.numel, device=flat.device))

    def take(self, flat: Tensor, origin: int = 0) -> Tensor:
        """The runs packed, from a vector that begins at element `origin`. One run is a view."""
        if len(self.starts) > _FEW_RUNS:
            return flat[self._index(flat, origin)]
        parts = [flat[start - origin : stop - origin] for start, stop in self._slices] or [flat[:0]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def put(self, flat: Tensor, packed: Tensor, origin: int = 0) -> None:
        """A copy to a GPU only queues. One from a GPU has arrived when this returns."""
        if len(self.starts) > _FEW_RUNS:
            flat[self._index(flat, origin)] = packed.to(flat, non_blocking=flat.is_cuda)
            return
        at = 0
        for start, stop in self._slices:
            flat[start - origin : stop - origin].copy_(packed[at : at + stop - start], non_blocking=flat.is_cuda)
            at += stop - start


NOTHING = Runs.span(0, 0)


class Region(NamedTuple):
    """The part of a tensor that one rank holds, and keeps packed: for each dimension, some intervals of indices."""

    shape: tuple[int, ...]
    intervals: tuple[Intervals, ...]

    @classmethod
    def flat(cls, numel: int, start: int = 0, stop: int | None = None) -> "Region":
        stop = numel if stop is None else stop
        return cls((numel,), (((start, stop),) if start < stop else (),))

    @classmethod
    def box(cls, shape: Sequence[int], intervals: Sequence[Intervals]) -> "Region":
        """One that is a single run becomes flat, so that equal regions compare as equal."""
        region = cls((*shape, 1), (*intervals, ((0, 1),)))
        return cls.flat(math.prod(shape), *region.runs.bounds) if len(region.runs.starts) < 2 else region

    @property
    def runs(self) -> Runs:
        return _runs(self)

    @property
    def whole(self) -> bool:
        return self.runs.numel == math.prod(self.shape)


@lru_cache(maxsize=4096)
def _runs(region: Region) -> Runs:
    shape, intervals = region
    cut = max((dim for dim, size in enumerate(shape) if intervals[dim] != ((0, size),)), default=0)
    rows = np.zeros(1, dtype=np.int64)
    for dim in range(cut):
        indices = Runs.of(*np.reshape(intervals[dim], (-1, 2)).T).indices()
        rows = np.add.outer(rows, indices * math.prod(shape[dim + 1 :])).ravel()
    starts, stops = np.reshape(intervals[cut], (-1, 2)).T * math.prod(shape[cut + 1 :])
    return Runs.of(np.add.outer(rows, starts).ravel(), np.add.outer(rows, stops).ravel())
