"""Which of a run's past has led to its model. A rollback leaves a branch behind, and a later one may return to it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from farflung.ledger.journal.curves import Rows
from farflung.ledger.ledger import Ledger

SETTLING_S = 120.0
"""After a rollback, a process that has not heard of it may still report the old branch."""


@dataclass(frozen=True)
class Stretch:
    """A generation, up to the tokens at which the lineage leaves it."""

    began: float
    ended: float
    tokens: float


@dataclass(frozen=True)
class Lineage:
    stretches: tuple[Stretch, ...]

    def holds(self, rows: Rows) -> NDArray[np.bool_]:
        """For each point of a curve."""
        times, tokens = rows[:, 0], rows[:, 1]
        held = np.zeros(len(rows), dtype=bool)
        for stretch in self.stretches:
            inside = (stretch.began <= times) & (times < stretch.ended) & (tokens <= stretch.tokens)
            least_to_come = np.minimum.accumulate(np.where(inside, tokens, math.inf)[::-1])[::-1]
            held |= inside & ((tokens <= least_to_come) | (times > stretch.began + SETTLING_S))
        return held


def read_lineage(ledger: Ledger, generation: int) -> Lineage:
    """Of the model in that generation. It takes a few requests for each rollback."""
    stretches, wanted, ended, tokens = [], generation, math.inf, math.inf
    while generation:
        record = ledger.admin_record(generation)
        if generation == wanted and (target := record.control.rollback):
            stretches.append(Stretch(record.time, ended, tokens))
            wanted, tokens = ledger.require_commit(0, target.versions[0]).generation, target.tokens
        ended = record.time
        generation = ledger.admin_record(generation - 1).control.generation if generation > 1 else 0
    return Lineage((*stretches, Stretch(-math.inf, ended, tokens)))
