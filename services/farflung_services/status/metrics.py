"""Prometheus metrics. The only text of a user's in a label is a learner's name, and only so many get series."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from farflung.schema.messages import Loss
from farflung_services.status.models import AlertCode, LearnerState, LearnerStatus, RunState, Status

MOST_LEARNERS = 100
_FIRST_SHOWN = ("stalled", "quarantined", "paused", "active", "joining", "lost")
"""The order in which learners get series of their own. One that has left gets none."""


def _useful(learner: LearnerStatus) -> float | None:
    merged = learner.tokens_merged or 0
    settled = merged + sum(learner.tokens_lost.values())
    return merged / settled if settled else None


_OF_A_LEARNER: dict[str, tuple[str, Callable[[LearnerStatus], float | None]]] = {
    "active": ("1 while it trains.", lambda one: one.state == "active"),
    "loss": ("Its training loss.", lambda one: one.loss),
    "steps": ("Its inner steps.", lambda one: one.steps),
    "tokens_per_second": ("Its speed.", lambda one: one.tokens_per_s),
    "weight": ("The factor on its merge weight.", lambda one: one.weight),
    "share_ratio": ("Its mean share of the merge over the recent rounds.", lambda one: one.share),
    "goodput_ratio": ("The share of its time spent outside run.step.", lambda one: one.goodput),
    "useful_ratio": ("The share of its settled tokens that merged.", _useful),
    "sent_bytes": ("Uploaded by its current process.", lambda one: one.bytes_up),
    "received_bytes": ("Downloaded by its current process.", lambda one: one.bytes_down),
    "heartbeat_age_seconds": ("The age of its last heartbeat.", lambda one: one.heard_s_ago),
}


def render_metrics(status: Status | None) -> bytes:
    """`None` is a store that did not answer. What is unknown is left out, so that it shows as a gap."""
    registry = CollectorRegistry()
    registry.register(_Snapshot(status))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, status: Status | None) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield from _gauge("store_up", "Whether the store answered.", self._status is not None)
        if self._status:
            yield from _recorded(self._status)
        if self._status and self._status.eligible is not None:
            yield from _live(self._status)
            yield from _each_learner(self._status)


def _gauge(name: str, meaning: str, value: float | None) -> Iterator[Metric]:
    if value is not None:
        yield GaugeMetricFamily(f"farflung_{name}", meaning, float(value))


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"farflung_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family


def _recorded(status: Status) -> Iterator[Metric]:
    codes, fragments = {alert.code for alert in status.warnings}, status.fragments
    yield from _gauge("bus_up", "Whether Redis answered.", status.bus == "ok")
    yield _labelled("run_state", "1 for the run's state.", "state", {s: s == status.state for s in get_args(RunState)})
    yield _labelled("warning", "1 while a warning holds.", "code", {c: c in codes for c in get_args(AlertCode)})
    yield from _gauge("tokens", "Tokens that have merged, or are about to. A rollback lowers it.", status.tokens)
    yield from _gauge("token_budget", "The run's total_tokens.", status.total_tokens)
    yield from _gauge("progress_ratio", "The share of the token budget that is done.", status.progress)
    yield from _gauge("quorum", "Usable contributions that a round needs.", status.quorum)
    yield from _gauge("sync_every_steps", "H as it is set.", status.settings.sync_every)
    yield from _gauge("effective_h_steps", "Steps that have lately passed between two versions.", status.effective_h)
    yield from _gauge("round_seconds", "The median time of recent rounds, from call to close.", status.round_s)
    yield from _gauge("stopping", "1 from the run's end until its last round.", status.stopping)
    yield from _gauge("last_commit_age_seconds", "The age of the newest commit.", status.last_commit_s_ago)
    yield from _gauge("critical_warnings", "Warnings that stop commits.", sum(one.critical for one in status.warnings))
    yield CounterMetricFamily("farflung_rounds", "Commits over all fragments.", status.rounds)
    yield _labelled("fragment_version", "The newest version.", "fragment", {str(f.index): f.version for f in fragments})
    times = {str(f.index): f.committed_at for f in fragments}
    yield _labelled("fragment_commit_timestamp_seconds", "When the newest version was committed.", "fragment", times)


def _live(status: Status) -> Iterator[Metric]:
    learners, states = status.learners, Counter(one.state for one in status.learners)
    yield _labelled("learners", "Learners in each state.", "state", {s: states[s] for s in get_args(LearnerState)})
    yield from _gauge("eligible_learners", "Live, unpaused learners with a weight above zero.", status.eligible)
    yield from _gauge("synchronizers", "Synchronizers that hold a lease.", len(status.synchronizers))
    yield from _gauge("blocked_fragments", "Fragments that cannot commit.", sum(f.blocked for f in status.fragments))
    yield from _gauge("tokens_per_second", "The speed of all active learners together.", status.tokens_per_s)
    yield from _gauge("finishes_in_seconds", "The time to the token budget at this speed.", status.finishes_in_s)
    yield from _gauge("loss", "The mean training loss of the active learners.", status.loss)
    yield from _gauge("goodput_ratio", "The share of learners' time spent outside run.step.", status.goodput)
    yield from _gauge("overwritten_ratio", "The share of learners' steps that adoption overwrote.", status.overwritten)
    yield from _gauge("useful_ratio", "The share of learners' settled tokens that merged.", status.useful)
    lost = {cause: status.tokens_lost.get(cause, 0) for cause in get_args(Loss)}
    yield _labelled("lost_tokens", "Tokens of the learners' current processes that never merged.", "cause", lost)
    moved = {"up": sum(one.bytes_up or 0 for one in learners), "down": sum(one.bytes_down or 0 for one in learners)}
    yield _labelled("learner_bytes", "Bytes moved by the learners' current processes.", "direction", moved)
    fates = {
        "merged": sum(one.tokens_merged or 0 for one in learners),
        "late": sum(one.tokens_late or 0 for one in learners),
        "overwritten": sum(one.tokens_overwritten or 0 for one in learners),
    }
    yield _labelled("learner_tokens", "What became of the tokens of the learners' current processes.", "fate", fates)


def _each_learner(status: Status) -> Iterator[Metric]:
    known = [one for state in _FIRST_SHOWN for one in status.learners if one.state == state]
    shown = known[:MOST_LEARNERS]
    yield from _gauge("omitted_learners", "Learners with no series, for lack of room.", len(known) - len(shown))
    for name, (meaning, figure) in _OF_A_LEARNER.items():
        values = {one.name: value for one in shown if (value := figure(one)) is not None}
        yield _labelled(f"learner_{name}", meaning, "learner", values)
