"""What a run needs from its links and machines. Arithmetic only; docs/deploy.md states the assumptions."""

import math
from dataclasses import dataclass

from farflung.core.errors import UsageError
from farflung.core.layout import default_fragments
from farflung.core.settings import Settings
from farflung.transport.store import CONNECTIONS_PER_OBJECT, PART_BYTES

WIRE_BITS = {"fp32": 29.6, "bf16": 12.4, "int8": 7.8, "int4": 3.65, "int2": 1.65}
"""Bits a value after entropy coding, for Gaussian changes. Heavier tails take fewer."""
CODED_PER_S = 150e6
"""Values that one core encodes, decodes or merges in a second."""
STORE_S = 0.03
"""A request from a synchronizer to its bucket."""
PAYLOAD_SHARE = 0.95
"""What the IP and TCP headers leave of a link."""
FIRST_WINDOW_BYTES = 14_600
LARGEST_WINDOW_BYTES = 3 << 20
MAX_LINK_LOAD = 0.5
MAX_FRAGMENTS = 64
TRANSFERS = 4
"""Fragments that a learner moves at once in each direction."""
ROUND_TRIPS = 4
"""In a recommended interval. Two would just fit the overlap, but the steps taken during one are overwritten."""
NEARLY = 1.5
"""More fragments mean more requests, so the fewest that come this near to the shortest interval are enough."""
ADAM_BYTES = 8
LEARNER_BASE_BYTES = 45e6
"""Clients, threads and their buffers."""
DAY_S = 86_400


@dataclass(frozen=True)
class Job:
    """The link is the slowest learner's, and the step the fastest's."""

    parameters: int
    step_s: float
    learners: int
    link_mbps: float
    rtt_ms: float = 100.0
    egress_usd_per_gb: float = 0.09
    upload_usd_per_gb: float = 0.0

    def __post_init__(self) -> None:
        for name, value, low, high in (
            ("--parameters", self.parameters, 1, 1e14),
            ("--step-s", self.step_s, 1e-4, DAY_S),
            ("--learners", self.learners, 1, 1e5),
            ("--link-mbps", self.link_mbps, 1e-3, 1e7),
            ("--rtt-ms", self.rtt_ms, 0, 1e4),
            ("--egress-usd-per-gb", self.egress_usd_per_gb, 0, 1e3),
            ("--upload-usd-per-gb", self.upload_usd_per_gb, 0, 1e3),
        ):
            if not low <= value <= high:
                raise UsageError(f"{name} {value:g} is impossible; it must be from {low:g} to {high:g}")

    @property
    def link_bytes_per_s(self) -> float:
        return PAYLOAD_SHARE * self.link_mbps * 1e6 / 8

    def transfer_s(self, size: float) -> float:
        """One request on a connection that has been idle, so that its window starts small and doubles."""
        rtt_s, rate = self.rtt_ms / 1000, self.link_bytes_per_s
        if rtt_s:
            connections = CONNECTIONS_PER_OBJECT if size > 2 * PART_BYTES else 1
            rate = min(rate, connections * LARGEST_WINDOW_BYTES / rtt_s)
        ramp = min(size, rate * rtt_s)
        return rtt_s * max(1.0, math.log2(max(1.0, ramp / FIRST_WINDOW_BYTES))) + size / rate


@dataclass(frozen=True)
class Plan:
    sync_every: int
    fragments: int
    overlap: int
    shortest_sync_every: int
    """The smallest H that hides the communication with this many fragments."""
    hidden: bool
    interval_s: float
    """Between two versions of a fragment. Longer than H steps where the link cannot keep up."""
    answer_s: float
    """From a call until the slowest link's contribution is in."""
    round_trip_s: float
    """From a call until that learner has adopted the result."""
    link_load: float
    overwritten: float
    """The share of that learner's steps which it takes between sending a fragment and adopting the result."""
    contribution_bytes: int
    update_bytes: int
    join_s: float
    learner_memory_bytes: int
    """Host memory, on top of the training script's own."""
    synchronizer_memory_bytes: int
    """Of all synchronizers together. A standby needs room for the fragments that it may take over."""
    synchronizer_cores: float
    bucket_bytes: int
    bytes_up_per_day: int
    """Contributions of all learners."""
    bytes_saved_per_day: int
    bytes_down_per_day: int
    egress_usd_per_day: float


def _sizes(job: Job, settings: Settings, fragments: int) -> tuple[float, float]:
    values = job.parameters / fragments
    return values * WIRE_BITS[settings.upload_codec] / 8, values * WIRE_BITS[settings.download_codec] / 8


def _times_s(job: Job, settings: Settings, fragments: int) -> tuple[float, float]:
    """A message takes half a round trip to arrive, and on average waits as long behind the previous request."""
    up, down = _sizes(job, settings, fragments)
    rtt_s, code_s = job.rtt_ms / 1000, job.parameters / fragments / CODED_PER_S
    answer = rtt_s + job.step_s / 2 + code_s + job.transfer_s(up) + rtt_s + STORE_S + code_s
    merge = (job.learners + 1) * code_s + 3 * STORE_S
    adopt = 2 * rtt_s + job.transfer_s(down) + code_s + job.step_s / 2
    return answer, answer + merge + adopt


def _busy_s(job: Job, settings: Settings, fragments: int) -> float:
    """The time in each interval for which the link's busier direction, or all the learner's transfers, are in use."""
    size = max(_sizes(job, settings, fragments))
    requests_s = job.rtt_ms / 1000 + job.transfer_s(size)  # an update's record is read first
    return fragments * max(size / job.link_bytes_per_s, requests_s / TRANSFERS)


def _interval_steps(job: Job, settings: Settings, fragments: int, round_trips: int) -> int:
    """The shortest that holds so many round trips, and leaves room on the link for saves and for catching up."""
    round_trip = math.ceil(_times_s(job, settings, fragments)[1] / job.step_s)
    return max(round_trips * round_trip, math.ceil(_busy_s(job, settings, fragments) / MAX_LINK_LOAD / job.step_s))


def _choose_fragments(job: Job, settings: Settings) -> int:
    fewest = default_fragments(job.parameters)
    counts = range(fewest, max(fewest, MAX_FRAGMENTS) + 1)
    intervals = {count: _interval_steps(job, settings, count, ROUND_TRIPS) for count in counts}
    enough = max(settings.sync_every, NEARLY * min(intervals.values()))
    return next(count for count, steps in intervals.items() if steps <= enough)


def make_plan(job: Job, settings: Settings, fixed_interval: bool = False) -> Plan:
    """`sync_every` is raised as far as the link needs, unless `fixed_interval`. `fragments` is chosen if unset."""
    if settings.mode != "decoupled":
        raise UsageError("a plan is for decoupled mode, in which learners train during a round; leave mode out")
    fragments = settings.fragments or _choose_fragments(job, settings)
    shortest, recommended = (_interval_steps(job, settings, fragments, trips) for trips in (2, ROUND_TRIPS))
    sync_every = settings.sync_every if fixed_interval else max(settings.sync_every, recommended)
    overlap = sync_every // 2 if settings.overlap is None else settings.overlap
    (up, down), (answer_s, round_trip_s) = _sizes(job, settings, fragments), _times_s(job, settings, fragments)
    busy_s = _busy_s(job, settings, fragments)
    interval_s = max(sync_every * job.step_s, round_trip_s, busy_s)
    intervals, values = job.learners * DAY_S / interval_s, job.parameters / fragments
    save = ADAM_BYTES * job.parameters if settings.save_every else 0
    sent, received = intervals * up * fragments, intervals * down * fragments
    saved = intervals * save / max(1, settings.save_every)
    kept = settings.keep_versions + settings.snapshot_every
    in_flight = min(fragments, math.ceil(fragments * round_trip_s / interval_s))
    return Plan(
        sync_every=sync_every,
        fragments=fragments,
        overlap=overlap,
        shortest_sync_every=shortest,
        hidden=sync_every >= shortest and round_trip_s <= overlap * job.step_s * (1 + 1e-9),
        interval_s=interval_s,
        answer_s=answer_s,
        round_trip_s=round_trip_s,
        link_load=busy_s / interval_s,
        overwritten=round_trip_s / interval_s,
        contribution_bytes=round(up),
        update_bytes=round(down),
        join_s=(4 * job.parameters + settings.snapshot_every * down * fragments + save) / job.link_bytes_per_s,
        # The published copy and the error feedback; two captures; the feedback and payloads of rounds in flight.
        learner_memory_bytes=round(
            LEARNER_BASE_BYTES + 5 * job.parameters + 4 * values * min(2, fragments) + in_flight * (values + up)
        ),
        # Parameters, momentum and residual; the sum and the held contributions of each open round.
        synchronizer_memory_bytes=round(
            12 * job.parameters + in_flight * (4 * values + min(job.learners * up, 4 * values))
        ),
        synchronizer_cores=(2 * job.learners + 1) * job.parameters / CODED_PER_S / interval_s,
        bucket_bytes=round(
            kept * fragments * (job.learners * up + down)
            + (kept // settings.snapshot_every + 1) * 12 * job.parameters
            + job.learners * save
        ),
        bytes_up_per_day=round(sent),
        bytes_saved_per_day=round(saved),
        bytes_down_per_day=round(received),
        egress_usd_per_day=(received * job.egress_usd_per_gb + (sent + saved) * job.upload_usd_per_gb) / 1e9,
    )


def parse_count(text: str) -> int:
    """A number of parameters as people write it: 125M, 1.3B, 7e9 or 1,000,000."""
    digits = text.strip().replace(",", "").replace("_", "")
    scale = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}.get(digits[-1:].upper())
    try:
        return round(float(digits[:-1]) * scale if scale else float(digits))
    except (ValueError, OverflowError):
        raise UsageError(f"{text!r} is not a number of parameters; write it like 125M, 1.3B or 7e9") from None
