"""A run's checkpoints, with what a person needs to choose between them."""

from dataclasses import dataclass

from farflung.ledger.checkpoints import time_of
from farflung.ledger.journal.curves import Curves
from farflung.ledger.journal.scores import contenders
from farflung.ledger.ledger import Ledger
from farflung.schema.journal import EVALUATOR, RUN, key_of
from farflung_services.status.past import Past

NEAR_S = 300.0
MEAN_S = 60.0


@dataclass(frozen=True)
class Listed:
    name: str
    time: float
    tokens: int
    loss: float | None
    """The learners' training loss, as a mean over the minute before."""
    metrics: dict[str, float]
    """What evaluators have logged for these very weights."""
    evaluated: dict[str, float]
    """The same, or if there is none, what they have logged at these tokens."""
    best: tuple[str, ...]
    """The names such as `best:loss` that stand for it."""
    automatic: bool
    versions: tuple[int, ...]


def list_checkpoints(ledger: Ledger, past: Past) -> list[Listed]:
    """Oldest first."""
    pinned = list(reversed(ledger.control().checkpoints.values()))
    listed, whole_run, scores = [], past.curves() if pinned else {}, past.scores() if pinned else {}
    best = contenders(pinned, scores)
    for one in sorted(pinned, key=lambda one: sum(one.versions)):
        time, metrics = time_of(ledger, one), scores.get(key_of(one.versions), {})
        near = past.view(time - NEAR_S, time + NEAR_S, undone=True).curves
        loss = _loss(near, time) if any(one.versions) else None
        evaluated = metrics or _evaluated(whole_run | near, one.tokens)
        aliases = tuple(alias for alias, name in best.items() if name == one.name)
        listed.append(
            Listed(one.name, time, one.tokens, loss, metrics, evaluated, aliases, one.automatic, one.versions)
        )
    return listed


def _loss(curves: Curves, time: float) -> float | None:
    """Only from before it, since a later point may show a divergence that the checkpoint does not hold."""
    if (rows := curves.get(("loss", RUN))) is None:
        return None
    last = max(0, int(rows[:, 0].searchsorted(time, "right")) - 1)
    recent = rows[: last + 1][rows[: last + 1, 0] > rows[last, 0] - MEAN_S]
    return float(recent[recent[:, 1] >= 0.9 * rows[last, 1], 2].mean())  # early on, the loss falls fast


def _evaluated(curves: Curves, tokens: int) -> dict[str, float]:
    found = {name: rows[rows[:, 1] == tokens] for (name, source), rows in curves.items() if source == EVALUATOR}
    return {name: float(rows[-1, 2]) for name, rows in found.items() if len(rows)}
