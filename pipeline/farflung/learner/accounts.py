"""What a learner knows of itself, and tells in its heartbeats."""

import threading
from dataclasses import dataclass, field

from farflung.core.messages import LearnerState, Totals

SMOOTHING = 0.2


@dataclass
class Accounts:
    """The training thread writes all but the byte counts."""

    began_at: float
    state: LearnerState = "joining"
    phase: str = ""
    steps: int = 0
    tokens: int = 0
    loss: float | None = None
    slots: tuple[int, ...] = ()
    step_s: float = 0.0
    tokens_per_step: float = 0.0
    stepped_at: float | None = None
    held_s: float = 0.0
    longest_hold_s: float = 0.0
    _totals: dict[str, float] = field(default_factory=dict)
    _adding: threading.Lock = field(default_factory=threading.Lock)

    def step(self, tokens: int, now: float) -> None:
        self.steps += 1
        self.tokens += tokens
        if self.stepped_at is not None:
            share = SMOOTHING if self.step_s else 1.0
            self.step_s += (now - self.stepped_at - self.step_s) * share
            self.tokens_per_step += (tokens - self.tokens_per_step) * share
        self.stepped_at = now

    def held(self, seconds: float) -> None:
        self.held_s += seconds
        if seconds > self.longest_hold_s:
            self.longest_hold_s = seconds

    def add(self, **amounts: float) -> None:
        with self._adding:
            for name, amount in amounts.items():
                self._totals[name] = self._totals.get(name, 0) + amount

    def pace_s(self, now: float) -> float:
        """The step time, or the time since the last step if that is longer, as it is during an evaluation."""
        stepped_at = self.stepped_at
        return self.step_s if stepped_at is None else max(self.step_s, now - stepped_at)

    def totals(self, now: float) -> Totals:
        with self._adding:
            times = {"elapsed_s": now - self.began_at, "held_s": self.held_s, "longest_hold_s": self.longest_hold_s}
            return Totals.model_validate(self._totals | {name: max(0.0, value) for name, value in times.items()})
