"""What a run needs from its links and machines. Arithmetic only; docs/deploy.md states the assumptions."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from farflung.ledger.buses.bucket import LIST_S
from farflung.protocol.learner.replica import TRANSFERS, most_buffers
from farflung.schema.choices import CODEC_CHOICES
from farflung.schema.errors import UsageError
from farflung.schema.layout import default_fragments
from farflung.schema.settings import Settings
from farflung.transport.runtime import Timing
from farflung_services.preflight import transfers
from farflung_services.preflight.bucket import bucket_bytes, save_bytes
from farflung_services.preflight.budget import Budget, Traffic, make_budget
from farflung_services.preflight.isotropy import largest_matrix
from farflung_services.preflight.job import DAY_S, Job
from farflung_services.preflight.rounds import CODE_S, IDLE_CORES, WHOLE_S, Rounds

MAX_FRAGMENTS = 64
"""Or four times the default for the model's size, if that is more."""
ROUND_TRIPS = 4
"""In a recommended interval. Two would just fit the overlap, but the steps taken during one are worth less."""
NEARLY = 1.5
"""More fragments mean more requests, so the fewest that come this near to the shortest interval are enough."""
USD_A_READ, USD_A_WRITE = 0.4e-6, 5e-6
BASE_BYTES = 75e6
"""Clients, threads and their buffers."""
UPDATES_ON_DISK = 16
DEVICE_BYTES = 5.6
"""The mirror of a published value, and room for its feedback."""
LEAST_SPARE = 0.1
"""The share of a link that a join or a save gets, however much the rounds want."""


@dataclass(frozen=True)
class Plan:
    sync_every: int
    fragments: int
    overlap: int
    shortest_sync_every: int
    """The smallest H that hides the communication with this many fragments."""
    shortest_set_by: str
    hidden: bool
    interval_s: float
    """Between two versions of a fragment. Longer than H steps where the link cannot keep up."""
    answer_s: float
    """From a call until the slowest link's contribution is in."""
    round_trip_s: float
    """From a call until that learner has adopted the result."""
    stages_s: dict[str, float]
    """The parts of that."""
    transfer_mbps: float
    transfer_set_by: str
    link_load: float
    overwritten: float
    """The share of that learner's steps which it takes between sending a fragment and adopting the result."""
    useful: float
    """The share of its steps that merge: all where they are transferred, and otherwise those that are not in flight."""
    contribution_bytes: int
    update_bytes: int
    first_upload_s: float
    """For the first learner to supply the initial weights, and as long again for the others to fetch them."""
    join_s: float
    """Without its disk: a new snapshot's weights, one update, and the learner's own saved optimizer."""
    join_bytes: int
    join_usd: float
    save_s: float
    last_send_s: float
    """For a learner that is told to stop to upload all its unsent work."""
    learner_memory_bytes: int
    """Host memory of all its ranks, on top of the training script's own."""
    rank_memory_bytes: int
    """The most that one rank holds, which is at a join if there are several."""
    node_memory_bytes: int
    node_disk_bytes: int
    """What spares a restart most of its download."""
    coding_device_bytes: int
    """Of each GPU, if it can spare them."""
    isotropic_device_bytes: int
    """What the isotropic merge takes of each GPU, at times."""
    isotropic_operations: int
    """For each parameter and round."""
    isotropic_share: float | None
    """Of the operations of training. It needs the tokens in a step."""
    synchronizer_memory_bytes: int
    """Of all synchronizers together."""
    one_synchronizer_memory_bytes: int
    """With the fragments that it inherits when another fails."""
    synchronizer_cores: float
    learner_cores: float
    """Of all its ranks, if they code on the CPU."""
    bucket_bytes: int
    bytes_up_per_day: int
    """Contributions of all learners."""
    bytes_saved_per_day: int
    bytes_down_per_day: int
    egress_usd_per_day: float
    """Downloads and uploads."""
    upload_usd_per_day: float
    slow_path_requests_per_day: int
    """To the store, for messages, if no process has Redis."""
    slow_path_usd_per_day: float
    run: Budget | None
    """Needs `total_tokens` and the tokens in a step."""


def _slow_path_requests(job: Job, interval_s: float) -> tuple[float, float]:
    """Reads and writes a day. A learner reads the synchronizers' mailboxes, and a synchronizer everyone's."""
    timing, learners, services = Timing(), job.learners, job.synchronizers
    beat_s = max(timing.bucket_s, min(timing.longest_beat_s, interval_s / timing.beats_per_interval))
    reads = (learners * services + services * (learners + services - 1)) / timing.bucket_s
    writes = learners / beat_s + services / timing.renew_s + (learners + 2 * services) / LIST_S
    return reads * DAY_S, writes * DAY_S


def _choose_fragments(job: Job, settings: Settings) -> int:
    fewest = default_fragments(job.parameters)
    counts = range(fewest, max(fewest, min(4096, max(4 * fewest, MAX_FRAGMENTS))) + 1)
    intervals = {count: Rounds(job, settings, count).needs(ROUND_TRIPS)[0] for count in counts}
    enough = max(settings.sync_every, NEARLY * min(intervals.values()))
    return next(count for count, steps in intervals.items() if steps <= enough)


def _learner_memory(rounds: Rounds, interval: int, in_flight: int, ranks: int) -> int:
    """What so many of a learner's ranks hold together."""
    job, values, fragments = rounds.job, rounds.values, rounds.fragments
    # The published copy and the error feedback; the host buffers; the feedback of the rounds in flight.
    share = (5 * job.parameters + 4 * values * most_buffers(fragments, interval) + in_flight * values) / job.ranks
    transferred = math.ceil(fragments * ranks / job.ranks)
    payloads = min(transferred, in_flight) * rounds.up_bytes
    if rounds.isotropy:  # each rank's finely coded share, and whole fragments in fp32 on their I/O ranks
        share += in_flight * values / job.ranks
        at_once = min(TRANSFERS, math.ceil(fragments / job.ranks / interval))
        whole = min(transferred, ranks * at_once) * 4 * values
    else:
        whole = 0
    joining = min(transferred, ranks) * 4 * values if job.ranks > 1 else 0
    return round(ranks * (BASE_BYTES + share) + whole + max(payloads, joining))


def _synchronizer_memory(rounds: Rounds, in_flight: int, fragments: int) -> int:
    """Beside the outer state, the sum and the held contributions of each open round."""
    open_round = 4 * rounds.values + min(rounds.job.learners * rounds.up_bytes, 4 * rounds.values)
    return round(BASE_BYTES / 2 + fragments * rounds.state_bytes + min(in_flight, fragments) * open_round)


def make_plan(job: Job, settings: Settings, fixed_interval: bool = False) -> Plan:
    """`sync_every` is raised as far as the link needs, unless `fixed_interval`. `fragments` is chosen if unset."""
    if settings.mode != "decoupled":
        raise UsageError("a plan is for decoupled mode, in which learners train during a round; leave mode out")
    fragments = settings.fragments or _choose_fragments(job, settings)
    rounds = Rounds(job, settings, fragments)
    (shortest, set_by), (recommended, _) = rounds.needs(2), rounds.needs(ROUND_TRIPS)
    sync_every = settings.sync_every if fixed_interval else max(settings.sync_every, recommended)
    overlap = sync_every // 2 if settings.overlap is None else settings.overlap
    up, down, round_trip_s = rounds.up_bytes, rounds.down_bytes, rounds.round_trip_s
    interval_s = max(sync_every * job.step_s, rounds.shortest_interval_s)
    useful = 1.0 if settings.carries else max(0.0, 1 - round_trip_s / interval_s)
    in_flight = min(fragments, math.ceil(fragments * round_trip_s / interval_s))

    def spare(size: float) -> float:
        """What the rounds leave of the links. They go on during a join, which has to catch up with them."""
        link = min(job.nodes * transfers.bytes_per_s(job.link_mbps), transfers.bytes_per_s(job.site_mbps))
        return max(LEAST_SPARE, 1 - fragments * size / interval_s / link)

    save, in_bucket = save_bytes(rounds), bucket_bytes(rounds, interval_s)
    saving_s = transfers.all_at_once_s(job, save / job.ranks, job.ranks) if save else 0.0
    weights_s = transfers.all_at_once_s(job, 4 * rounds.values, fragments) + job.parameters * WHOLE_S / job.ranks
    updates_s = transfers.all_at_once_s(job, down, fragments) + job.parameters * CODE_S / job.ranks
    join_bytes = 4 * job.parameters + down * fragments + save
    intervals = job.learners * DAY_S / interval_s
    sent, received = intervals * up * fragments, intervals * down * fragments
    reads, writes = _slow_path_requests(job, interval_s)
    saved = intervals * save / max(1, settings.save_every)
    rate, rate_set_by = transfers.transfer_rate(job, max(up, down))
    isotropy, tokens = rounds.isotropy, job.tokens_per_step
    return Plan(
        sync_every=sync_every,
        fragments=fragments,
        overlap=overlap,
        shortest_sync_every=shortest,
        shortest_set_by=set_by,
        hidden=sync_every >= shortest and round_trip_s <= overlap * job.step_s * (1 + 1e-9),
        interval_s=interval_s,
        answer_s=rounds.answer_s,
        round_trip_s=round_trip_s,
        stages_s=rounds.stages_s,
        transfer_mbps=8 * rate / 1e6,
        transfer_set_by=rate_set_by,
        link_load=rounds.link_busy_s / interval_s,
        overwritten=round_trip_s / interval_s,
        useful=useful,
        contribution_bytes=round(up),
        update_bytes=round(down),
        first_upload_s=weights_s,
        join_s=rounds.snapshots_s + (weights_s + updates_s + saving_s) / spare(down),
        join_bytes=round(join_bytes),
        join_usd=join_bytes * job.egress_usd_per_gb / 1e9,
        save_s=saving_s / spare(up),
        # Fragments upload while the next ones are encoded.
        last_send_s=max(
            rounds.code_s + transfers.all_at_once_s(job, up, fragments),
            job.parameters * CODE_S / job.ranks + transfers.transfer_s(job, up),
        ),
        learner_memory_bytes=_learner_memory(rounds, sync_every, in_flight, job.ranks),
        rank_memory_bytes=_learner_memory(rounds, sync_every, in_flight, 1),
        node_memory_bytes=_learner_memory(rounds, sync_every, in_flight, math.ceil(job.ranks / job.nodes)),
        node_disk_bytes=round((4 * job.parameters + UPDATES_ON_DISK * down * fragments + 2 * save) / job.nodes),
        coding_device_bytes=round(DEVICE_BYTES * job.parameters / job.ranks + (5 * rounds.values if isotropy else 0)),
        isotropic_device_bytes=largest_matrix(job).device_bytes if isotropy else 0,
        isotropic_operations=round(isotropy.operations / job.parameters) if isotropy else 0,
        isotropic_share=isotropy.share_of_training(tokens * sync_every) if isotropy and tokens else None,
        synchronizer_memory_bytes=_synchronizer_memory(rounds, in_flight, fragments),
        one_synchronizer_memory_bytes=_synchronizer_memory(
            rounds, in_flight, math.ceil(fragments / max(1, job.synchronizers - 1))
        ),
        synchronizer_cores=rounds.synchronizer_cpu_s / interval_s + IDLE_CORES * job.synchronizers,
        learner_cores=fragments * rounds.learner_cpu_s / interval_s,
        bucket_bytes=round(in_bucket),
        bytes_up_per_day=round(sent),
        bytes_saved_per_day=round(saved),
        bytes_down_per_day=round(received),
        egress_usd_per_day=(received * job.egress_usd_per_gb + (sent + saved) * job.upload_usd_per_gb) / 1e9,
        upload_usd_per_day=(sent + saved) * job.upload_usd_per_gb / 1e9,
        slow_path_requests_per_day=round(reads + writes),
        slow_path_usd_per_day=reads * USD_A_READ + writes * USD_A_WRITE,
        run=make_budget(rounds, sync_every, useful, Traffic(2 * weights_s, join_bytes, save, in_bucket)),
    )


class CodecOffer(NamedTuple):
    codec: str
    egress_usd_per_day: float
    loss_percent: float
    """What the quality study's small models lose by it, against `int4`."""


def codec_offers(job: Job, settings: Settings, found: Plan) -> list[CodecOffer]:
    """Each codec that the study has measured, both ways, at the plan's own H and P. The dearest comes first."""
    offers = []
    for name, choice in CODEC_CHOICES.items():
        if choice.loss_percent is not None:
            same = {"sync_every": found.sync_every, "fragments": found.fragments}
            other = settings.model_copy(update=same | {"upload_codec": name, "download_codec": name})
            offers.append(CodecOffer(name, make_plan(job, other, True).egress_usd_per_day, choice.loss_percent))
    return sorted(offers, key=lambda offer: offer.loss_percent)
