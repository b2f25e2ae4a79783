"""How long a fragment's round takes, and how much of an interval it keeps the links and the cores busy."""

import math
from dataclasses import dataclass
from functools import cached_property

from farflung.protocol.learner.isotropy import Isotropy
from farflung.protocol.learner.replica import TRANSFERS
from farflung.schema.choices import CODEC_CHOICES, OUTER_OPTIMIZER_CHOICES, outer_dtype
from farflung.schema.settings import Settings
from farflung_services.preflight import transfers
from farflung_services.preflight.isotropy import device_s, planned_isotropy
from farflung_services.preflight.job import Job

# CPU seconds for each value, rounded from benchmarks.sizes, benchmarks.crowd and benchmarks.kernels.
CODE_S = 10e-9
"""A rank copies and encodes its share, or applies and adopts it."""
CARRY_S = 2e-9
"""An I/O rank joins the ranks' parts into a payload, or deals one out, the way between the ranks included."""
CHECK_S, SUM_S, PUBLISH_S, SNAPSHOT_S = 6e-9, 1e-9, 10e-9, 30e-9
WHOLE_S = 18e-9
"""An I/O rank reads or writes a whole version, hashes it, and puts it on its disk."""
IDLE_CORES = 0.05
"""Of a synchronizer, for its heartbeats and its looks at the store."""
SERIAL_SHARE = 0.15
"""Of a round's arithmetic, what more cores do not shorten."""
MAX_LOAD = 0.5
"""Of a link or a synchronizer. The rest is for saves, joins and catching up."""


@dataclass(frozen=True)
class Rounds:
    job: Job
    settings: Settings
    fragments: int

    @property
    def values(self) -> float:
        return self.job.parameters / self.fragments

    @property
    def up_bytes(self) -> float:
        return self.values * CODEC_CHOICES[self.settings.upload_codec].wire_bits / 8

    @property
    def down_bytes(self) -> float:
        return self.values * CODEC_CHOICES[self.settings.download_codec].wire_bits / 8

    @property
    def state_bytes(self) -> float:
        """A fragment's parameters, residual and outer optimizer's vectors: in a synchronizer, and in a snapshot."""
        vectors = 1 + OUTER_OPTIMIZER_CHOICES[self.settings.outer_optimizer].state_vectors
        return (4 + vectors * {"float32": 4, "bfloat16": 2}[outer_dtype(self.settings.download_codec)]) * self.values

    @property
    def code_s(self) -> float:
        return self.values * (CODE_S / self.job.ranks + CARRY_S * (self.job.ranks > 1))

    @property
    def learner_cpu_s(self) -> float:
        """For one fragment's round, of all its ranks together."""
        return self.values * (CODE_S * (3 if self.isotropy else 2) + 2 * CARRY_S * (self.job.ranks > 1))

    @cached_property
    def isotropy(self) -> Isotropy | None:
        return planned_isotropy(self.job, self.settings)

    @property
    def even_out_s(self) -> float:
        """The I/O rank decodes the whole fragment, waits for a step to end, has its GPU work, and encodes again."""
        if self.isotropy is None:
            return 0.0
        return self.values * CODE_S + self.job.step_s / 2 + device_s(self.isotropy, self.fragments)

    def _shared_s(self, cpu_s: float) -> float:
        return self.values * cpu_s * (SERIAL_SHARE + (1 - SERIAL_SHARE) / self.job.sync_cores)

    @cached_property
    def stages_s(self) -> dict[str, float]:
        """In order. A message takes half a round trip to arrive, and waits as long behind the previous request."""
        job, rtt_s = self.job, self.job.rtt_ms / 1000
        stages = {
            "call": rtt_s + job.step_s * (1 + (job.ranks > 1)),  # several ranks agree to meet a step ahead
            "encode": self.code_s,
            "even out": self.even_out_s,
            "upload": transfers.transfer_s(job, self.up_bytes) + rtt_s,
            # Learners on equal links answer together, which is the worst case.
            "check": transfers.synchronizer_transfer_s(job, self.up_bytes, job.learners)
            + max(self._shared_s(CHECK_S), job.learners * self.values * CHECK_S / job.sync_cores),
            "merge": self._shared_s(job.learners * SUM_S + PUBLISH_S)
            + transfers.synchronizer_transfer_s(job, self.down_bytes)
            + transfers.STORE_S,
            "download": rtt_s + transfers.transfer_s(job, self.down_bytes),
            "adopt": self.code_s,
        }
        # An answer leaves at the end of a step, and the result is adopted at the end of a later one.
        flight_s = sum(stages.values()) - stages["call"]
        stages["adopt"] += (math.ceil(flight_s / job.step_s) + (job.ranks > 1)) * job.step_s - flight_s
        return stages

    @property
    def answer_s(self) -> float:
        return sum(self.stages_s[stage] for stage in ("call", "encode", "even out", "upload", "check"))

    @property
    def round_trip_s(self) -> float:
        return sum(self.stages_s.values())

    @property
    def link_busy_s(self) -> float:
        """In each interval, for the busier direction of a learner's links."""
        return transfers.busy_s(self.job, max(self.up_bytes, self.down_bytes), self.fragments)

    @property
    def even_out_busy_s(self) -> float:
        """In each interval. Each of a rank's transfers evens out at most one fragment in a step."""
        if self.isotropy is None:
            return 0.0
        return math.ceil(self.fragments / self.job.ranks / TRANSFERS) * max(self.even_out_s, self.job.step_s)

    @property
    def synchronizer_cpu_s(self) -> float:
        """In each interval, of all of them together."""
        each = self.job.learners * (CHECK_S + SUM_S) + PUBLISH_S + SNAPSHOT_S / self.settings.snapshot_every
        return self.job.parameters * each

    @property
    def snapshots_s(self) -> float:
        """To store the first snapshot that a joiner asks for. The rest go up beside its download."""
        return self.values * SNAPSHOT_S + transfers.synchronizer_transfer_s(self.job, self.state_bytes)

    @property
    def synchronizer_busy_s(self) -> float:
        """In each interval, for the cores or the link of the one with the most fragments."""
        job, snapshot = self.job, self.state_bytes / self.settings.snapshot_every  # written, and read back by clean-up
        moved = max(job.learners * self.up_bytes, self.down_bytes) + snapshot
        cpu_s = self.synchronizer_cpu_s / self.fragments / job.sync_cores
        return math.ceil(self.fragments / job.synchronizers) * max(
            cpu_s, moved / transfers.bytes_per_s(job.sync_link_mbps)
        )

    @property
    def shortest_interval_s(self) -> float:
        """To which a shorter one stretches."""
        return max(self.round_trip_s, self.link_busy_s, self.synchronizer_busy_s)

    def needs(self, round_trips: int) -> tuple[int, str]:
        """The shortest interval that holds so many round trips and overloads nothing, in steps, and what sets it."""
        step_s = self.job.step_s
        return max(
            (round_trips * math.ceil(round(self.round_trip_s / step_s, 6)), "the round trip"),
            (math.ceil(self.link_busy_s / MAX_LOAD / step_s), "the link"),
            (math.ceil(self.even_out_busy_s / step_s), "evening out"),
            (math.ceil(self.synchronizer_busy_s / MAX_LOAD / step_s), "the synchronizer"),
        )
