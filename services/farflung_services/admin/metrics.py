"""Prometheus metrics. No label holds a learner's name or any other text that users choose, so series are bounded."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from farflung_services.admin.models import AlertCode, LearnerState, RunState, Status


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
        if self._status and self._status.bus == "ok":
            yield from _live(self._status)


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
    yield from _gauge("tokens", "Tokens trained by all learners. A rollback lowers it.", status.tokens)
    yield from _gauge("token_budget", "The run's total_tokens.", status.total_tokens)
    yield from _gauge("quorum", "Usable contributions that a round needs.", status.quorum)
    yield from _gauge("sync_every_steps", "H as it is set.", status.settings.sync_every)
    yield from _gauge("effective_h_steps", "Steps that have lately passed between two versions.", status.effective_h)
    yield from _gauge("round_seconds", "The median time of recent rounds, from call to close.", status.round_s)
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
    moved = {"up": sum(one.bytes_up or 0 for one in learners), "down": sum(one.bytes_down or 0 for one in learners)}
    yield _labelled("learner_bytes", "Bytes moved by the learners' current processes.", "direction", moved)
    fates = {
        "merged": sum(one.tokens_merged or 0 for one in learners),
        "late": sum(one.tokens_late or 0 for one in learners),
        "overwritten": sum(one.tokens_overwritten or 0 for one in learners),
    }
    yield _labelled("learner_tokens", "What became of the tokens of the learners' current processes.", "fate", fates)
