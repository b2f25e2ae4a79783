"""Counting the run's tokens: exactly in a synchronizer, and by extrapolation in a learner."""

from collections import deque
from collections.abc import Collection, Iterable

from farflung.schema.control import ControlState
from farflung.schema.messages import Heartbeat, Lease
from farflung.schema.records import TokenCount

KEPT_ABSENT = 32
MAX_TOTAL = (1 << 62) - 1


class Counter:
    """Adds up learners' cumulative counts, so that a lost or repeated heartbeat changes nothing."""

    def __init__(self, useful: "Counter | None" = None) -> None:
        self.useful = useful
        """A second counter, of useful tokens, which this one keeps in step."""
        self.generation = 0
        self.total = 0
        self.counted: dict[str, tuple[int, int]] = {}
        self._unrecorded: dict[str, int] = {}
        """Each live learner's tokens that it has not yet seen in any token count."""

    def hear(self, heartbeat: Heartbeat) -> None:
        if heartbeat.state == "joining":  # it may be about to restore the count of an earlier process
            return
        self._count(heartbeat.learner, heartbeat.incarnation, heartbeat.tokens, heartbeat.tokens_recorded)
        if self.useful:
            self.useful._count(
                heartbeat.learner, heartbeat.incarnation, heartbeat.useful_tokens, heartbeat.useful_recorded
            )

    def _count(self, learner: str, its_incarnation: int, reported: int, recorded: int) -> None:
        incarnation, tokens = self.counted.pop(learner, (-1, 0))
        if its_incarnation > incarnation:
            incarnation, tokens = its_incarnation, 0
        if its_incarnation == incarnation:
            tokens = tokens or recorded  # of a learner that we have not counted, only it can say what the total holds
            self.total = min(MAX_TOTAL, self.total + max(0, reported - tokens))
            if reported >= tokens:
                self._unrecorded[learner] = max(0, reported - recorded)
            tokens = max(tokens, reported)
        self.counted[learner] = (incarnation, tokens)

    def absorb(self, other: TokenCount) -> None:
        """Take in a count from a record or another synchronizer."""
        if other.generation < self.generation:
            return
        if self.useful and other.useful:
            self.useful.absorb(other.useful)
        ahead = 0
        if other.counted and other.generation == self.generation:  # a bare total does not say whom it leaves out
            unheard = [name for name in self._unrecorded if other.counted.get(name, (-1, 0))[0] < self.counted[name][0]]
            ahead = sum(self._unrecorded[name] for name in unheard)
        for name, theirs in other.counted.items():
            ours = self.counted.get(name, theirs)
            if ours[0] == theirs[0]:
                ahead += max(0, ours[1] - theirs[1])
            elif ours[0] < theirs[0]:
                self._unrecorded.pop(name, None)
            self.counted[name] = max(ours, theirs)
        self.total = min(MAX_TOTAL, max(other.total + ahead, self.total if other.generation == self.generation else 0))
        self.generation = other.generation

    def token_count(self, live: Collection[str]) -> TokenCount:
        """The count, forgetting all but the last few absent learners. One that returns says what was recorded."""
        self._unrecorded = {name: tokens for name, tokens in self._unrecorded.items() if name in live}
        for name in [name for name in self.counted if name not in live][:-KEPT_ABSENT]:
            del self.counted[name]
        useful = self.useful.token_count(live) if self.useful else None
        return TokenCount(generation=self.generation, total=self.total, counted=dict(self.counted), useful=useful)


def recorded_count(control: ControlState) -> TokenCount:
    """What the admin chain holds, from the last rollback or seal."""
    useful = TokenCount(generation=control.generation, total=control.useful_tokens)
    return TokenCount(generation=control.generation, total=control.tokens, useful=useful)


def present_count(leases: Iterable[Lease], heartbeats: Iterable[Heartbeat]) -> TokenCount:
    """The synchronizers' count, and what the learners in it have reported since."""
    counter = Counter(useful=Counter())
    for lease in leases:
        counter.absorb(lease.token_count)
    for heartbeat in heartbeats:
        if heartbeat.learner in counter.counted:
            counter.hear(heartbeat)
    return counter.token_count(counter.counted)


class Estimate:
    """Between two token counts, assumes that the others keep their recent pace relative to this learner."""

    def __init__(self, learner: str, incarnation: int) -> None:
        self._learner, self._incarnation = learner, incarnation
        self._points: deque[tuple[int, int]] = deque(maxlen=8)
        self._basis = (0, 0, 0, 0.0)  # generation, total, own tokens in it, others' tokens per own; replaced whole
        self._shown = (0, 0)

    @property
    def recorded(self) -> int:
        return self._basis[2]

    def start_from(self, restored_tokens: int) -> None:
        """Tokens restored from a save were counted under an earlier incarnation."""
        self._basis = (*self._basis[:2], restored_tokens, 0.0)
        self._points.clear()

    def absorb(self, token_count: TokenCount) -> None:
        generation, total, own, ratio = self._basis
        if (token_count.generation, token_count.total) <= (generation, total):
            return
        if token_count.generation > generation:
            self._points.clear()
        incarnation, counted = token_count.counted.get(self._learner, (-1, 0))
        own = max(own, counted) if incarnation == self._incarnation else own
        if self._points and own == self._points[-1][0]:
            self._points.clear()  # we stood still, which says nothing about relative pace
        self._points.append((own, token_count.total - own))
        first_own, first_others = self._points[0]
        if own > first_own:
            ratio = max(0.0, (token_count.total - own - first_others) / (own - first_own))
        self._basis = (token_count.generation, token_count.total, own, ratio)

    def at_least(self, own_tokens: int) -> int:
        _, total, own, _ = self._basis
        return total + max(0, own_tokens - own)

    def value(self, own_tokens: int) -> int:
        generation, total, own, ratio = self._basis
        ahead = max(0, own_tokens - own)
        self._shown = max(self._shown, (generation, total + ahead + int(ahead * ratio)))
        return self._shown[1]
