"""What the ranks of a learner tell each other at every step: a few numbers, which are summed."""

import time
from collections.abc import Callable
from typing import NamedTuple

from farflung.learner.ranks.mailbox import RankGoneError
from farflung.learner.ranks.rank_group import RankGroup
from farflung.learner.signals.preemption import Preemption
from farflung.schema.errors import FarflungError

STRAGGLER_S = 7.0
"""How long a rank that an exception has stopped waits for the others. A DataLoader takes 5 s to miss its workers."""


class Vote(NamedTuple):
    """In the sum, each flag is the number of ranks that raised it."""

    tokens: int = 0
    estimate: int = 0
    """The run's tokens, from the leader alone."""
    budget_estimate: int = 0
    data_estimate: int = 0
    losses: int = 0
    """How many ranks know a loss. In a pipeline, only the last stage does."""
    loss_millionths: int = 0
    wanted: int = 0
    """There is something to attend to at the next step."""
    changed: int = 0
    preempted: int = 0
    signal_age_ms: int = 0
    failed: int = 0
    leaving: int = 0

    def with_loss(self, loss: float | None) -> "Vote":
        known = loss is not None and abs(loss) < 1e9
        return self._replace(losses=1, loss_millionths=round(1e6 * (loss or 0))) if known else self

    @property
    def loss(self) -> float | None:
        return self.loss_millionths / 1e6 / self.losses if self.losses else None


class Votes:
    """Every vote has the same shape, so ranks that have come to different places still understand each other."""

    def __init__(self, ranks: RankGroup, preemption: Preemption, name: str) -> None:
        self._ranks, self._preemption, self._name = ranks, preemption, name
        self._pending: Callable[[], Vote] | None = None

    def _cast(self, vote: Vote, timeout_s: float | None = None) -> Callable[[], Vote]:
        preemption, cast_at = self._preemption, time.monotonic()
        if preemption.noticed:
            vote = vote._replace(preempted=1, signal_age_ms=int(1000 * (cast_at - preemption.arrived_at)))
        wait = self._ranks.start_sum(vote, timeout_s)

        def result() -> Vote:
            try:
                sums = Vote(*wait())
            except RankGoneError as error:
                raise FarflungError(f"{self._name}: {error}") from None
            if sums.preempted and not preemption.noticed:
                preemption.notice(cast_at - sums.signal_age_ms / sums.preempted / 1000)
            if sums.failed:
                raise FarflungError(f"another rank of {self._name} has failed, so this one stops too")
            if sums.leaving and not vote.leaving:
                raise FarflungError(
                    f"another rank of {self._name} has left, so this one stops too; call run.step equally often on all"
                )
            return sums

        return result

    def start(self, vote: Vote) -> None:
        self._pending = self._cast(vote)

    def read(self) -> Vote | None:
        """The sum of the vote that was last started, if any."""
        pending, self._pending = self._pending, None
        return pending() if pending else None

    def exchange(self, vote: Vote) -> Vote:
        return self._cast(vote)()

    def fail(self) -> None:
        self._cast(Vote(failed=1))

    def gather_to_leave(self, tokens: int, interrupted: bool) -> tuple[int, bool]:
        """Wait for every rank. Returns the tokens not yet counted, and whether all came.

        After SIGTERM the wait is limited, since another rank may be stuck in the script's own collectives.
        """
        counted, until = 0, time.monotonic() + STRAGGLER_S
        try:
            if not self._preemption.noticed:
                counted = self._last_tokens()
            while True:
                timeout_s = None
                if self._preemption.noticed:
                    left_s = self._preemption.seconds_left() - 1
                    timeout_s = max(0.1, min(left_s, until - time.monotonic()) if interrupted else left_s)
                sums = self._cast(Vote(tokens=tokens, leaving=1), timeout_s)()
                counted, tokens = counted + sums.tokens, 0
                if sums.leaving == self._ranks.size:
                    counted += self._last_tokens()
                    if sums.preempted:  # a rank that voted long ago may have given up waiting since
                        self._cast(Vote(leaving=1), max(0.1, min(STRAGGLER_S, self._preemption.seconds_left() - 1)))()
                    return counted, True
        except (RuntimeError, FarflungError):
            if not self._preemption.noticed:
                raise
            return counted + tokens, False

    def _last_tokens(self) -> int:
        try:
            return (self.read() or Vote()).tokens
        except FarflungError:  # after SIGTERM, the last step's vote may have met that of a rank which left sooner
            if not self._preemption.noticed:
                raise
            return 0
