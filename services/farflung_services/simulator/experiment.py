"""One cluster under failures, beside the same chips in data-parallel training."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from farflung.schema.settings import Settings
from farflung_services.simulator.failures import DAY_S, Availability, Cluster, Hardware, Shift, availability, shifts
from farflung_services.simulator.rounds import MOST_LEARNERS, Rounds, run_rounds

FAILURES = 20_000
"""Enough for figures that vary by about half a point between seeds."""
SHORTEST_S = 7200.0
LONGEST_S = 3650 * DAY_S
LEARNER_STEPS = 30_000
"""The rounds are simulated with real learners, so only for about this many of their steps in all."""
FEWEST_INTERVALS = 4


@dataclass(frozen=True)
class Experiment:
    hardware: Hardware = field(default_factory=Hardware)
    settings: Settings = field(default_factory=lambda: Settings(warm_up_rounds=0))
    step_s: float = 1.0
    flight_steps: int = 2
    duration_s: float | None = None
    seed: int = 0

    def span_s(self, cluster: Cluster) -> float:
        enough_s = FAILURES / self.hardware.failures_per_s(cluster.chips)
        return self.duration_s or min(LONGEST_S, max(SHORTEST_S, enough_s))

    def tape(self, cluster: Cluster) -> Iterator[Shift]:
        return shifts(self.hardware, cluster, self.span_s(cluster), self.seed)

    def availability(self, cluster: Cluster) -> Availability:
        return availability(self.tape(cluster), cluster.learners, self.span_s(cluster))

    def rounds(self, cluster: Cluster) -> Rounds:
        """Over the start of the tape."""
        steps = max(
            FEWEST_INTERVALS * self.settings.sync_every, LEARNER_STEPS // max(8, min(MOST_LEARNERS, cluster.learners))
        )
        steps = int(min(steps, self.span_s(cluster) / self.step_s))
        tape = shifts(self.hardware, cluster, steps * self.step_s, self.seed)
        return run_rounds(tape, cluster.learners, self.settings, steps, self.step_s, self.flight_steps)


def ways(cluster: Cluster) -> dict[str, Cluster]:
    """The ways to train on a cluster's chips that are compared, by name."""
    parallel = {"non-elastic": Cluster(cluster.chips, elastic=False), "elastic": Cluster(cluster.chips)}
    return parallel | ({"decoupled": cluster} if cluster.learners > 1 else {})
