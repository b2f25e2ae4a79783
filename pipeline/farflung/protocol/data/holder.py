"""One learner's side of the data chain: what it holds, and what it writes next.

    ahead --draw--> drawn --deliver--> delivered --step--> unmerged --its rounds commit--> done
      ^               |
      +---put back----+

A learner writes its whole lease each time. The write is create-only, so it lands only on the state that it was made
from, and no position is ever in two leases.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from farflung.protocol.data import chain
from farflung.protocol.data.absence import Absent
from farflung.protocol.data.spans import Spans, positions, split, union
from farflung.protocol.tokens import Estimate
from farflung.schema.data import DataLease, DataPlan, DataState, size
from farflung.schema.records import TokenCount

LEASE_S = 4.0
"""A lease lasts this long at least, and longer with many learners, whose writes would otherwise collide."""
LEASE_S_A_LEARNER = 0.5
FIRST_DRAWS = 4
LEASES_A_LEARNER = 32
"""A short run is cut finer, since the leases are also how learners hear of each other's progress."""


@dataclass
class Draw:
    """One batch for all of a learner's ranks, or one shard."""

    spans: Spans
    """Its leased part. It is emptied if the lease is taken back."""
    positions: list[int]
    repeats: int = 0
    begun: bool = False
    """Whether some of it has been trained on already, as with a shard."""


class Proposal(NamedTuple):
    state: DataState
    reason: str
    granted: Spans
    trained: int
    repeats: int


class Holder:
    """Its caller lets one thread in at a time."""

    def __init__(self, name: str, incarnation: int, plan: DataPlan, draw_size: int, now: float) -> None:
        self._name, self._incarnation = name, incarnation
        self.state, self.draw_size = DataState(plan=plan), draw_size
        self._wish = plan
        self._ahead: Spans = ()
        self._drawn: dict[int, Draw] = {}
        self._delivered: list[Draw] = []
        self._unmerged: deque[tuple[int, Spans]] = deque()
        self._tickets = self._trained = self._repeats = self._filler = 0
        self._told_trained = self._told_repeats = self._written = 0
        self._written_at, self._pace, self._rate = now, (now, 0), 0.0
        self._estimate = Estimate(name, incarnation)
        self._leaving = self._gone = False
        self.learners = 1
        """How many are expected, for as long as fewer hold leases."""

    @property
    def trained(self) -> int:
        """An estimate for the whole run. It falls only on a rollback."""
        return self._estimate.value(self._trained)

    @property
    def holds_nothing(self) -> bool:
        return not (self._written or self._repeats > self._told_repeats)

    @property
    def more_to_lease(self) -> bool:
        return not self._leaving and self.state.unleased != 0

    @property
    def has_ahead(self) -> bool:
        return bool(self._ahead)

    @property
    def wants_exchange(self) -> bool:
        low = size(self._ahead) < self._lease_size(self.state)
        return low if self.more_to_lease else not self._ahead and self._trained > self._told_trained

    def draw(self, fewest: int) -> tuple[int, list[int]] | None:
        """A ticket and its positions. The last of the data is filled up to `fewest` with repeats."""
        if not self._ahead or (size(self._ahead) < self.draw_size and self.more_to_lease):
            return None
        spans, self._ahead = split(self._ahead, self.draw_size)
        return self._issue(spans, max(0, fewest - size(spans)))

    def draw_repeats(self) -> tuple[int, list[int]]:
        """For a learner that must train on without a lease."""
        return self._issue((), self.draw_size)

    def _issue(self, spans: Spans, repeats: int) -> tuple[int, list[int]]:
        self._tickets += 1
        self._filler = self._filler or self.state.cursor + sum(self._name.encode()) * self.state.plan.length
        extra, self._filler = range(self._filler, self._filler + repeats), self._filler + repeats
        draw = self._drawn[self._tickets] = Draw(spans, [*positions(spans), *extra], repeats)
        return self._tickets, draw.positions

    def begin(self, ticket: int) -> None:
        if ticket in self._drawn:
            self._drawn[ticket].begun = True

    def deliver(self, ticket: int) -> None:
        if ticket in self._drawn:
            self._delivered.append(self._drawn.pop(ticket))

    def put_back(self) -> None:
        """The script has dropped its iterator, and with it what the workers had read ahead."""
        self._ahead = union(self._ahead, *(draw.spans for draw in self._drawn.values()))
        self._repeats += sum(len(draw.positions) for draw in self._drawn.values() if draw.begun)
        self._drawn.clear()

    def step(self, steps: int) -> None:
        """What has been delivered is trained, in the learner's step of this number."""
        if spans := union(*(draw.spans for draw in self._delivered)):
            self._unmerged.append((steps, spans))
        self._trained += size(spans)
        self._repeats += sum(draw.repeats for draw in self._delivered)
        self._delivered.clear()

    def merged(self, steps: float) -> None:
        while self._unmerged and self._unmerged[0][0] <= steps:
            self._unmerged.popleft()

    def leave(self) -> None:
        """Give back all that is not trained."""
        self._leaving = True
        self.put_back()
        self._ahead = union(self._ahead, *(draw.spans for draw in self._delivered))
        self._delivered.clear()

    def close(self) -> None:
        """Also give back what has not merged."""
        self.leave()
        self._gone = True

    def see(self, state: DataState) -> None:
        """Take in the newest state. No proposal of ours may be undecided."""
        lease = state.leases.get(self._name)
        if self._written and (lease is None or lease.written != self._written):
            self._ahead, self._written, self._told_trained = (), 0, self._trained
            self._unmerged.clear()
            for draw in (*self._drawn.values(), *self._delivered):
                draw.spans = ()
        self.state = state
        counted = {self._name: (self._incarnation, self._told_trained)}
        self._estimate.absorb(TokenCount(generation=state.generation, total=state.progress.trained, counted=counted))

    def _lease_size(self, state: DataState) -> int:
        """In whole draws. Leases shrink towards the end, so that all learners finish together."""
        learners = max(self.learners, len(state.leases.keys() | {self._name}))
        count = self._rate * max(LEASE_S, LEASE_S_A_LEARNER * learners)
        count = max(count, 1 if state.plan.shards else FIRST_DRAWS * self.draw_size)
        if state.plan.total is not None:
            count = min(count, state.plan.total / LEASES_A_LEARNER / learners, (state.unleased or 0) / 4 / learners)
        return max(1, math.ceil(count / self.draw_size)) * self.draw_size

    def rewind(self, pinned: DataState | None, generation: int) -> Proposal:
        state = chain.rewind(self.state, pinned, generation).model_copy(update={"number": self.state.number + 1})
        return Proposal(state, "the run was rolled back", (), self._trained, self._repeats)

    def propose(self, absent: Absent, ended: bool, now: float) -> Proposal | None:
        """The next record, if one is worth writing. `ended` says whether the admin chain has ended the run."""
        if now - self._pace[0] >= 0.1 and self._trained > self._pace[1]:
            self._rate, self._pace = (self._trained - self._pace[1]) / (now - self._pace[0]), (now, self._trained)
        state, reasons = self._take_back(absent, ended)
        held = union(*(draw.spans for draw in (*self._drawn.values(), *self._delivered)))
        unmerged = union(*(spans for _, spans in self._unmerged))
        repeats, granted = self._repeats - self._told_repeats, union()
        if self._leaving:
            lost = unmerged if self._gone and not state.progress.used_up else ()
            if self._ahead or (self._gone and self._written):
                reasons.append("it is leaving")
            state = state.model_copy(update={"returned": union(state.returned, self._ahead, lost)})
            repeats += size(lost)
        else:
            if not ended and size(self._ahead) < (count := self._lease_size(state)):
                state, granted = chain.hand_out(state, count + -size(self._ahead) % self.draw_size)
            held = union(held, self._ahead, granted)
        if granted:
            reasons.append(f"it takes {size(granted):,} more")
        news = self._trained > self._told_trained or self._repeats > self._told_repeats
        if news and (self._leaving or not self._ahead or now - self._written_at >= self._report_s(state)):
            reasons.append("it says how far it has trained")
        if not reasons:
            return None
        leases = {name: lease for name, lease in state.leases.items() if name != self._name}
        if not self._gone:
            leases[self._name] = DataLease(
                incarnation=self._incarnation, written=state.number + 1, untrained=held, unmerged=unmerged
            )
        update = {"number": state.number + 1, "leases": leases, "repeats": state.repeats + repeats}
        proposal = Proposal(state.model_copy(update=update), "; ".join(reasons), granted, self._trained, self._repeats)
        self._returning = self._ahead if self._leaving else ()
        return proposal

    _returning: Spans = ()
    """What the undecided proposal gives back."""

    def _report_s(self, state: DataState) -> float:
        return 2 * max(LEASE_S, LEASE_S_A_LEARNER * len(state.leases))

    def _take_back(self, absent: Absent, ended: bool) -> tuple[DataState, list[str]]:
        state, reasons = self.state, list[str]()
        if ended or self._leaving:
            return state, reasons
        if state.progress.used_up:
            if self._wish.total is None or self._wish.total > state.cursor:
                plan = state.plan.model_copy(update={"total": self._wish.total})
                if not self._tickets:  # a learner that took part has no say, or the largest wish would always win
                    return state.model_copy(update={"plan": plan, "leases": {}}), ["it brings more epochs"]
            return state, reasons
        for name, lease in self.state.leases.items():
            if lease.incarnation < self._incarnation if name == self._name else name in absent.lost:
                state = chain.take_back(state, name, unmerged_too=True)
                reasons.append(f"{name} was lost")
            elif name in absent.idle - {self._name} and lease.untrained and state.unleased == 0 and not self._ahead:
                state = chain.take_back(state, name, unmerged_too=False)
                reasons.append(f"{name} is not training, and no other data is left")
        return state, reasons

    def landed(self, proposal: Proposal, now: float) -> None:
        """Our proposal is the chain's newest record."""
        lease = proposal.state.leases.get(self._name)
        self._told_trained, self._told_repeats, self._written_at = proposal.trained, proposal.repeats, now
        if lease:
            self._ahead = union(() if self._returning else self._ahead, proposal.granted)
            self._written = lease.written
        self._returning = ()
        self.see(proposal.state)
