"""What happens to the learners in a trial."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.quality.trial import Trial
from farflung_services.simulator.failures import Cluster, Hardware, Shift, shifts
from farflung_services.simulator.tape import read_tape

SPEED_SPREAD = 0.18
FAILING_CHIPS = 1_200_000


@dataclass(frozen=True)
class Turn:
    at_s: float
    learner: int
    kind: Literal["join", "pace", "leave", "crash"]
    speed: float = 1.0


def turns(trial: Trial) -> Iterator[Turn]:
    """A scenario is one of `SCENARIOS`, or the path of a tape from `farflung simulate`."""
    if trial.scenario in SCENARIOS:
        return SCENARIOS[trial.scenario](trial)
    return _replay(trial, read_tape(Path(trial.scenario)))


def _steady(trial: Trial) -> Iterator[Turn]:
    return (Turn(0, number, "join") for number in range(trial.learners))


def _unequal(trial: Trial) -> Iterator[Turn]:
    for number in range(trial.learners):
        yield Turn(0, number, "join", 1 - SPEED_SPREAD * number / (trial.learners - 1))


def _churn(trial: Trial) -> Iterator[Turn]:
    """Each learner in turn is away for a third of the run, so at times two are. Every other one goes by crashing."""
    yield from _steady(trial)
    span_s = 1.5 * trial.steps / trial.learners
    for number in range(trial.learners):
        goes_at = span_s * (0.05 + 0.6 * number / trial.learners)
        yield Turn(goes_at, number, "crash" if number % 2 else "leave")
        yield Turn(goes_at + span_s / 3, number, "join")


def _borrowed(trial: Trial) -> Iterator[Turn]:
    """Half of the learners are there only for the middle half of the work."""
    own, quarter_s = trial.learners // 2, trial.steps / trial.learners / 2
    yield from (Turn(0, number, "join") for number in range(own))
    for number in range(own, trial.learners):
        yield Turn(quarter_s, number, "join")
        yield Turn(2 * quarter_s, number, "leave")


def _failures(trial: Trial) -> Iterator[Turn]:
    """The tape of `farflung simulate --chips 1.2M` with the trial's learners and seed."""
    return _replay(trial, shifts(Hardware(), Cluster(FAILING_CHIPS, trial.learners), trial.steps, trial.seed))


def _replay(trial: Trial, tape: Iterable[Shift]) -> Iterator[Turn]:
    yield from _steady(trial)
    yield from (Turn(time_s, number, "pace", capacity) for time_s, number, capacity in tape if number < trial.learners)


SCENARIOS = {"steady": _steady, "unequal": _unequal, "churn": _churn, "borrowed": _borrowed, "failures": _failures}
