"""Counting the run's tokens: exactly in a synchronizer, and by extrapolation in a learner."""

from collections import deque
from collections.abc import Collection

from farflung.core.messages import Progress
from farflung.core.records import Tally

KEPT_ABSENT = 32
MAX_TOTAL = (1 << 62) - 1


class Counter:
    """Adds up learners' cumulative counts, so that a lost or repeated heartbeat changes nothing."""

    def __init__(self) -> None:
        self.epoch = 0
        self.total = 0
        self.counted: dict[str, tuple[int, int]] = {}
        self._unrecorded: dict[str, int] = {}
        """Each live learner's tokens that it has not yet seen in any tally."""

    def hear(self, progress: Progress) -> None:
        incarnation, tokens = self.counted.pop(progress.learner, (-1, 0))
        if progress.incarnation > incarnation:
            incarnation, tokens = progress.incarnation, 0
        if progress.incarnation == incarnation:
            tokens = max(tokens, progress.tokens_recorded)
            self.total = min(MAX_TOTAL, self.total + max(0, progress.tokens - tokens))
            if progress.tokens >= tokens:
                self._unrecorded[progress.learner] = progress.tokens - progress.tokens_recorded
            tokens = max(tokens, progress.tokens)
        self.counted[progress.learner] = (incarnation, tokens)

    def absorb(self, other: Tally) -> None:
        """Take in a count from a record or another synchronizer."""
        if other.epoch < self.epoch:
            return
        ahead = 0
        if other.counted and other.epoch == self.epoch:  # a bare total does not say whom it leaves out
            unheard = [name for name in self._unrecorded if other.counted.get(name, (-1, 0))[0] < self.counted[name][0]]
            ahead = sum(self._unrecorded[name] for name in unheard)
        for name, theirs in other.counted.items():
            ours = self.counted.get(name, theirs)
            if ours[0] == theirs[0]:
                ahead += max(0, ours[1] - theirs[1])
            elif ours[0] < theirs[0]:
                self._unrecorded.pop(name, None)
            self.counted[name] = max(ours, theirs)
        self.total = min(MAX_TOTAL, max(other.total + ahead, self.total if other.epoch == self.epoch else 0))
        self.epoch = other.epoch

    def tally(self, live: Collection[str]) -> Tally:
        """The count, forgetting all but the last few absent learners. One that returns says what was recorded."""
        self._unrecorded = {name: tokens for name, tokens in self._unrecorded.items() if name in live}
        for name in [name for name in self.counted if name not in live][:-KEPT_ABSENT]:
            del self.counted[name]
        return Tally(epoch=self.epoch, total=self.total, counted=dict(self.counted))


class Estimate:
    """Between two tallies, assumes that the others keep their recent pace relative to this learner."""

    def __init__(self, learner: str, incarnation: int) -> None:
        self._learner, self._incarnation = learner, incarnation
        self._points: deque[tuple[int, int]] = deque(maxlen=8)
        self._basis = (0, 0, 0, 0.0)  # epoch, total, own tokens in it, others' tokens per own; replaced whole
        self._shown = (0, 0)

    @property
    def recorded(self) -> int:
        return self._basis[2]

    def start_from(self, restored_tokens: int) -> None:
        """Tokens restored from a save were counted under an earlier incarnation."""
        self._basis = (*self._basis[:2], restored_tokens, 0.0)
        self._points.clear()

    def absorb(self, tally: Tally) -> None:
        epoch, total, own, ratio = self._basis
        if (tally.epoch, tally.total) <= (epoch, total):
            return
        if tally.epoch > epoch:
            self._points.clear()
        incarnation, counted = tally.counted.get(self._learner, (-1, 0))
        own = max(own, counted) if incarnation == self._incarnation else own
        if self._points and own == self._points[-1][0]:
            self._points.clear()  # we stood still, which says nothing about relative pace
        self._points.append((own, tally.total - own))
        first_own, first_others = self._points[0]
        if own > first_own:
            ratio = max(0.0, (tally.total - own - first_others) / (own - first_own))
        self._basis = (tally.epoch, tally.total, own, ratio)

    def at_least(self, own_tokens: int) -> int:
        _, total, own, _ = self._basis
        return total + max(0, own_tokens - own)

    def value(self, own_tokens: int) -> int:
        epoch, total, own, ratio = self._basis
        ahead = max(0, own_tokens - own)
        self._shown = max(self._shown, (epoch, total + ahead + int(ahead * ratio)))
        return self._shown[1]
