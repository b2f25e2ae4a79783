"""What has become of a learner's tokens. Each is merged, in flight, or lost with a cause.

A token trains every fragment, and may merge in some and not in others. So each fragment stands for its share of it.
"""

from collections import defaultdict
from collections.abc import Sequence

from farflung.protocol.learner.fragment import FragmentState
from farflung.schema.messages import Loss, Totals

CREDIT_INTERVALS = 3
"""Work counts towards the budget before it has merged, so that the progress is smooth, but only this much of it."""


class Accounts:
    def __init__(self, fragments: Sequence[FragmentState]) -> None:
        self._fragments = fragments
        self.counts: dict[str, int] = defaultdict(int)
        """Bytes moved and resets, by their names in `Totals`."""
        self._merged_steps = self._merged_tokens = self._overwritten_steps = 0.0
        self._lost: dict[Loss, float] = defaultdict(float)
        self._start = (0, 0)
        """The steps and tokens that were restored from a save."""
        self._credit = (0, 0, 0)
        """What to take from the learner's count, and the least and the most that is useful. It is replaced whole."""

    def start_from(self, steps: int, tokens: int) -> None:
        self._start, self._credit = (steps, tokens), (tokens, 0, 0)

    def merged(self, steps: int, tokens: int) -> None:
        self._merged_steps += steps / len(self._fragments)
        self._merged_tokens += tokens / len(self._fragments)

    def lost(self, cause: Loss, steps: int, tokens: int) -> None:
        self._overwritten_steps += 0 if cause == "late" else steps / len(self._fragments)
        if tokens:
            self._lost[cause] += tokens / len(self._fragments)

    def useful(self, tokens: int) -> int:
        """How many of the learner's `tokens` count towards a budget of merged work. It never falls."""
        deducted, least, most = self._credit
        return max(least, min(tokens - deducted, most))

    def renew_credit(self, steps: int, tokens: int, interval: int) -> None:
        """Work that was counted and then lost is paid back from the work that follows."""
        tokens_a_step = (tokens - self._start[1]) / max(1, steps - self._start[0])
        most = round(self._merged_tokens + CREDIT_INTERVALS * interval * tokens_a_step)
        self._credit = (self._start[1] + round(sum(self._lost.values())), self.useful(tokens), most)

    def settled_steps(self) -> int:
        """Up to this step of the learner's, no work is still in flight in any fragment."""
        return min(one.steps_at - (one.pending.steps if one.pending else 0) for one in self._fragments)

    def totals(self, tokens: int, **times: float) -> Totals:
        in_flight = (
            max(0, tokens - one.tokens_at) + (one.pending.tokens if one.pending else 0) for one in self._fragments
        )
        fates = {
            "merged_steps": self._merged_steps,
            "merged_tokens": self._merged_tokens,
            "late_tokens": self._lost.get("late", 0.0),
            "overwritten_steps": self._overwritten_steps,
            "overwritten_tokens": sum(amount for cause, amount in self._lost.items() if cause != "late"),
            "restored_tokens": self._start[1],
            "lost_tokens": tuple(self._lost.items()),
            "in_flight_tokens": sum(in_flight) / len(self._fragments),
        }
        return Totals.model_validate({**fates, **self.counts, **times})
