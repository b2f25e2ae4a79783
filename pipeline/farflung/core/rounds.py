"""One fragment's rounds: when to call, how long to wait, and when to close.

training --due--> called --quorum--> grace --all in, or time up--> merging --landed--> training
    ^               |
    +--no quorum----+        any phase but merging --the run ends--> ending --last round--> finished
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from farflung.core.cadence import Cadence
from farflung.core.control import Change, Control
from farflung.core.events import Action, Amend, Announce, Merge, RollBack
from farflung.core.grace import Grace
from farflung.core.messages import Abandoned, Call, Phase, RoundView
from farflung.core.offers import Offers, Verdict
from farflung.core.records import Commit, Rejected
from farflung.core.roster import Roster
from farflung.core.tokens import Counter as TokenCounter

REPEAT_S = 1.0
LAST_ROUND_S = 30.0
STRIKES = 3


@dataclass
class Shared:
    """What all the rounds of one synchronizer see."""

    control: Control
    roster: Roster
    counter: TokenCounter
    late: Counter[str]
    next_call: int


def _learners(count: int) -> str:
    return f"{count} more learner{'' if count == 1 else 's'}"


class Round:
    def __init__(self, head: Commit, fragments: int, shared: Shared) -> None:
        self.index, self._shared = head.fragment, shared
        self._cadence = Cadence(self.index, fragments, shared.roster)
        self._grace = Grace()
        self._strikes: Counter[str] = Counter()
        self._calls: deque[tuple[int, float]] = deque(maxlen=8)
        self._seen = {
            name: (incarnation, notice.serial)
            for name, (incarnation, notice) in shared.roster.notices[self.index].items()
            if notice.base < head.version
        }
        self._call = 0
        self._called_at = self._closed_at = self._repeat_at = 0.0
        self._open(head)

    def _open(self, head: Commit) -> None:
        self.head = head
        self.offers = Offers(self.index, head.version)
        self._phase: Phase = "training"
        self._reason = "is training"
        self._blocked = False
        self._missing: set[str] = set()
        self._quorum_at: float | None = None
        self._window_s: float | None = None
        self._ending_since: float | None = None
        self._abandoned: Announce | None = None
        self._rejected: deque[Rejected] = deque(maxlen=64)
        self._late: set[str] = set()

    def landed(self, commit: Commit, now: float) -> None:
        roster = self._shared.roster
        if self._quorum_at is not None:
            self._grace.saw_round(self._quorum_at - self._called_at, now - self._closed_at, roster.live)
        self._seen = {name: seen for name, seen in self._seen.items() if name in roster.members}
        self._strikes = Counter({name: n for name, n in self._strikes.items() if name in roster.members})
        self._cadence.landed()
        self._open(commit)

    def decide(self, now: float) -> Iterator[Action]:
        shared, control = self._shared, self._shared.control
        if self._phase == "merging":
            return
        self._blocked = False
        if control.rollback and control.epoch > self.head.epoch:
            self._enter("merging", f"returns to checkpoint {control.rollback.name}")
            self._quorum_at = None
            tally = shared.counter.tally(shared.roster.live)
            yield RollBack(self.index, self.head.version, control, control.rollback, tally, self._reason)
            return
        self._take_notices(now)
        if control.end is None or self.index not in control.sealed:
            yield from self.offers.fetches(now)
        if control.end:
            yield from self._last_round(now, control.end.position)
            return
        if self._phase in ("ending", "finished"):
            self._enter("training", "is training again")
            self._ending_since = None
        if control.settings.mode == "lockstep":
            yield from self._lockstep(now)
        else:
            if self._phase == "training":
                self._call_if_due(now)
            if self._phase != "training":
                yield from self._gather(now)
        yield from self._repeat(now)

    def view(self, now: float) -> RoundView:
        left_s = None
        if self._phase == "grace" and self._quorum_at is not None and self._window_s is not None:
            left_s = max(0.0, self._quorum_at + self._window_s - now)
        return RoundView(
            fragment=self.index,
            version=self.head.version,
            phase=self._phase,
            reason=f"fragment {self.index} {self._reason}",
            blocked=self._blocked,
            answered=tuple(sorted(self.offers.latest)),
            missing=tuple(sorted(self._missing)) if self._phase != "training" else (),
            rejected=tuple(self._rejected),
            grace_s=self._window_s if left_s is not None else None,
            grace_left_s=left_s,
        )

    def _enter(self, phase: Phase, reason: str) -> None:
        self._phase, self._reason = phase, reason

    def _verdict(self) -> Verdict:
        return self.offers.judge(self._shared.control, self.head.sizes)

    def _take_notices(self, now: float) -> None:
        for name, (incarnation, notice) in self._shared.roster.notices[self.index].items():
            if notice.base > self.head.version or self._seen.get(name, (-1, -1)) >= (incarnation, notice.serial):
                continue
            self._seen[name] = (incarnation, notice.serial)
            for call, called_at in self._calls:
                if call == notice.call:
                    self._grace.saw_answer(name, now - called_at)
            if notice.base == self.head.version:
                self.offers.add(name, notice, now)
            elif not any(entry.stored.key.endswith(f".{notice.token}") for entry in self.head.merged):
                self._late.add(name)
                self._shared.late[name] += 1

    def _shortfall(self) -> str | None:
        """Why no call could reach the quorum, if none could."""
        roster, control = self._shared.roster, self._shared.control
        short = control.settings.quorum - len(roster.weighted | self.offers.weighty(control).keys())
        if short <= 0:
            return None
        if roster.working and not roster.weighted:
            return "cannot merge: the total weight is zero, as every training learner has weight 0"
        return f"waits for {_learners(short)}"

    def _left_behind(self) -> list[str]:
        """Learners that have stopped working, and whose last work no round has considered yet."""
        offers = self.offers.weighty(self._shared.control)
        return [name for name in offers if name not in self._shared.roster.working and not offers[name].passed_over]

    def _call_if_due(self, now: float) -> None:
        shared, roster = self._shared, self._shared.roster
        if shortfall := self._shortfall():
            self._reason, self._blocked = shortfall, True
            return
        stranded = self._left_behind() and len(roster.weighted) < shared.control.settings.quorum
        # Answers that we never called for: the last owner went away in mid-round.
        orphaned = self._cadence.fresh and any(o.notice.call for o in self.offers.latest.values())
        steps_left = self._cadence.steps_left(shared.control.settings, self.head)
        if steps_left > 0 and not stranded and not orphaned:
            self._blocked = self._abandoned is not None
            self._reason = self._abandoned.reason if self._abandoned else f"is due in {steps_left:.0f} steps"
            return
        shared.next_call += 1
        self._call, self._called_at, self._repeat_at = shared.next_call, now, now
        self._cadence.called()
        self._calls.append((self._call, now))
        self._quorum_at = None
        self._enter("called", "is due")

    def _gather(self, now: float) -> Iterator[Action]:
        roster, control = self._shared.roster, self._shared.control
        offers = self.offers.latest
        self._missing = roster.working - self.offers.answering(self._call, self._called_at)
        unchecked = [offer for offer in offers.values() if offer.unchecked]
        all_in = not self._missing and not unchecked and not roster.unsure
        short = control.settings.quorum - self.offers.usable(control, self.head.sizes)
        if short > 0:
            self._quorum_at = None
            self._enter("called", f"waits for {_learners(short)}")
            if all_in:
                yield from self._abandon(now, self._verdict())
            return
        if self._quorum_at is None:
            self._quorum_at = now
        self._window_s = self._grace.window_s(
            control.settings, roster, self._missing, self._quorum_at - self._called_at
        )
        deadline = self._quorum_at + self._window_s
        if all_in:
            yield from self._close(now, self._verdict(), "every learner answered")
        elif self._missing and now >= deadline and not any(offer.arrived_at <= deadline for offer in unchecked):
            for name in self._missing:
                self._grace.saw_silence(name, now - self._called_at)
            yield from self._close(now, self._verdict(), f"the grace window of {self._window_s:.2f} s ran out")
        elif self._missing:
            self._enter("grace", f"has its quorum, and gives {_learners(len(self._missing))} time")
        else:
            self._enter("grace", "has its quorum, and is checking the last answers")

    def _lockstep(self, now: float) -> Iterator[Action]:
        roster, control, offers = self._shared.roster, self._shared.control, self.offers.latest
        done = self._call if self._abandoned else 0
        fresh = {name: offer.notice.call for name, offer in offers.items() if offer.notice.call > done}
        if not fresh and not roster.working:
            fresh = dict.fromkeys(self._left_behind(), max(done, self.head.slot) + 1)
        if not fresh:
            reason = self._shortfall() or (self._abandoned.reason if self._abandoned else None)
            self._enter("training", reason or "is training")
            self._blocked = reason is not None
            return
        if self._phase == "training":
            self._called_at = now
        slot = min((call for name, call in fresh.items() if name in roster.working), default=max(fresh.values()))
        self._missing = {
            name
            for name in roster.working - fresh.keys()
            if min(roster.members[name].progress.slots[self.index : self.index + 1], default=0) <= slot
        }
        waiting = len(self._missing) + sum(offer.unchecked for offer in offers.values())
        self._enter("called", f"waits for {_learners(waiting)}")
        if waiting or roster.unsure:
            return
        verdict = self._verdict()
        if len(verdict.merged) >= control.settings.quorum:
            self._call = slot
            yield from self._close(now, verdict, "every member answered")
        elif (short := control.settings.quorum - len(roster.working | fresh.keys())) > 0:
            self._reason, self._blocked = f"waits for {_learners(short)}", True
        else:
            self._call = slot
            yield from self._abandon(now, verdict)

    def _last_round(self, now: float, end: int) -> Iterator[Action]:
        """Learners send their work unasked when they see the end, so this waits for them to stop working."""
        shared, roster = self._shared, self._shared.roster
        self._missing, self._quorum_at = set(roster.working), None
        if self.index in shared.control.sealed:
            self._enter("finished", "has had its last round")
            return
        if self._ending_since is None:
            self._ending_since = self._called_at = now
        self._enter("ending", f"waits for the last work of {_learners(len(self._missing))}")
        if self.head.final != end:
            slowest_s = max((roster.members[name].progress.step_s for name in roster.working), default=0.0)
            deadline = self._ending_since + LAST_ROUND_S + 2 * (slowest_s + self._grace.longest_answer_s())
            unchecked = any(offer.unchecked for offer in self.offers.latest.values())
            if unchecked or ((self._missing or roster.unsure) and now < deadline):
                return
            verdict = self._verdict()
            if verdict.merged:
                yield from self._close(now, verdict, "the last round", final=end)
                return
        reason = f"fragment {self.index} has no more work to merge"
        yield Amend(Change(action="seal", fragment=self.index, since=end, tokens=shared.counter.total, reason=reason))

    def _close(self, now: float, verdict: Verdict, reason: str, final: int = 0) -> Iterator[Action]:
        shared, settings = self._shared, self._shared.control.settings
        self._enter("merging", f"is merging: {reason}")
        self._closed_at = now
        yield from self._strike(verdict)
        lockstep = settings.mode == "lockstep"
        paced = self._cadence.closed()
        yield Merge(
            fragment=self.index,
            base=self.head.version,
            control=shared.control,
            merged=verdict.merged,
            rejected=(*self._rejected, *verdict.rejected),
            absent=tuple(sorted(self._missing - self.offers.latest.keys())),
            late=tuple(sorted(self._late)),
            sizes=verdict.sizes,
            tally=shared.counter.tally(shared.roster.live),
            final=final,
            slot=max(self._call, self.head.slot + 1) if lockstep else 0,
            interval_steps=settings.sync_every if lockstep else paced,
            round_s=now - self._called_at,
            reason=reason,
        )

    def _abandon(self, now: float, verdict: Verdict) -> Iterator[Action]:
        settings = self._shared.control.settings
        if verdict.rejected:
            cause = f"{verdict.rejected[0].learner} was rejected as {verdict.rejected[0].reason}"
        elif verdict.merged or not self.offers.latest:
            cause = f"it needs {_learners(settings.quorum - len(verdict.merged))} with weight"
        else:
            cause = "the total weight was zero; check the learners' weights and the tokens= that they report"
        self._enter("training", f"committed nothing: {cause}")
        self._rejected.extend(verdict.rejected)
        message = Abandoned(
            fragment=self.index, base=self.head.version, call=self._call, rejected=tuple(self._rejected)
        )
        self._abandoned, self._repeat_at = Announce(message, self._reason), now
        self._cadence.abandoned(settings)
        self.offers.carry_over(verdict)
        yield from self._strike(verdict)

    def _strike(self, verdict: Verdict) -> Iterator[Action]:
        for entry in verdict.merged:
            self._strikes.pop(entry.learner, None)
        for rejected in verdict.rejected:
            self._strikes[rejected.learner] += 1
            if self._strikes[rejected.learner] >= STRIKES:
                del self._strikes[rejected.learner]
                reason = f"rejected {STRIKES} times running, last as {rejected.reason}"
                yield Amend(Change(action="quarantine", name=rejected.learner, reason=reason))

    def _repeat(self, now: float) -> Iterator[Action]:
        if now < self._repeat_at or self._phase == "merging":
            return
        self._repeat_at = now + REPEAT_S
        if self._abandoned:
            yield self._abandoned
        if self._phase != "training" and self._shared.control.settings.mode == "decoupled":
            yield Announce(Call(fragment=self.index, base=self.head.version, call=self._call), self._reason)
