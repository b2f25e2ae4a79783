"""The failure model of the Decoupled DiLoCo paper: when each learner steps, and on what share of its chips."""

import heapq
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

DAY_S = 86400.0
_QUANTILES = 4000


@dataclass(frozen=True)
class Hardware:
    """The paper gives `chip_mtbf_days`. The other defaults are fitted to its Table 1 by `benchmarks.quality.fit`."""

    chip_mtbf_days: float = 365.0
    slice_chips: int = 512
    repair_s: float = 64.0
    """The mean time for which a failure takes a slice out."""
    repair_shape: float = 1.1
    repair_exponent: float = 2.4
    scale_down_s: float = 18.0
    scale_up_s: float = 14.0

    def failures_per_s(self, chips: float) -> float:
        return chips / (self.chip_mtbf_days * DAY_S)

    def repair_time_s(self, quantile: float) -> float:
        return self.repair_s * self._exponentiated_weibull(quantile) / self._unscaled_mean

    def _exponentiated_weibull(self, quantile: float) -> float:
        return math.pow(-math.log1p(-min(quantile ** (1 / self.repair_exponent), 1 - 1e-16)), 1 / self.repair_shape)

    @cached_property
    def _unscaled_mean(self) -> float:
        return fmean(self._exponentiated_weibull((number + 0.5) / _QUANTILES) for number in range(_QUANTILES))


@dataclass(frozen=True)
class Cluster:
    chips: int
    learners: int = 1
    elastic: bool = True


class Shift(NamedTuple):
    """From this time on, a learner steps on this share of its chips. All begin at 1, and 0 is a stall."""

    time_s: float
    learner: int
    capacity: float


def shifts(hardware: Hardware, cluster: Cluster, duration_s: float, seed: int) -> Iterator[Shift]:
    """Every learner's shifts, in order of time."""
    lives = (_life(hardware, cluster, number, seed) for number in range(cluster.learners))
    for shift in heapq.merge(*lives):
        if shift.time_s >= duration_s:
            return
        yield shift


def _life(hardware: Hardware, cluster: Cluster, learner: int, seed: int) -> Iterator[Shift]:
    """Only chips that are stepping fail. Otherwise a large job that waits for its hardware would never run at all.

    An elastic learner scales up once all its slices are back, and takes in those that are whenever it scales down.
    """
    dice, chips = random.Random(f"{seed}/{learner}"), cluster.chips / cluster.learners
    slices = max(1, round(chips / hardware.slice_chips))
    now = 0.0
    back_at: list[float] = []
    while True:
        fails_at = now + dice.expovariate(hardware.failures_per_s(chips) * (1 - len(back_at) / slices))
        if back_at and max(back_at) < fails_at:
            stalled_at = max(back_at)
            now = stalled_at + hardware.scale_up_s
        else:
            stalled_at = fails_at
            back_at.append(fails_at + hardware.repair_time_s(dice.random()))
            if cluster.elastic and len(back_at) < slices:
                now = fails_at + hardware.scale_down_s
            else:
                now = max(fails_at, min(back_at)) + hardware.scale_up_s
        back_at = [time_s for time_s in back_at if time_s > now]
        yield Shift(stalled_at, learner, 0.0)
        yield Shift(now, learner, 1 - len(back_at) / slices)


class Availability(NamedTuple):
    goodput: float
    """The share of chip time spent stepping."""
    uptime: float
    """The share of time in which any learner is stepping."""
    stalls: int


def availability(tape: Iterable[Shift], learners: int, duration_s: float) -> Availability:
    capacities, total, stepping = [1.0] * learners, float(learners), learners
    now = work_s = down_s = 0.0
    stalls = 0
    for time_s, learner, capacity in tape:
        work_s += total * (time_s - now)
        down_s += 0.0 if stepping else time_s - now
        total += capacity - capacities[learner]
        stepping += bool(capacity) - bool(capacities[learner])
        now, capacities[learner] = time_s, capacity
        stalls += not capacity
    work_s += total * (duration_s - now)
    down_s += 0.0 if stepping else duration_s - now
    uptime = max(0.0, 1 - down_s / duration_s)
    return Availability(min(uptime, max(0.0, work_s / learners / duration_s)), uptime, stalls)
