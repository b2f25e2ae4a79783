"""One fragment's rounds: when to call, how long to wait, and when to close.

training --due--> called --quorum--> grace --all in, or time up--> merging --landed--> training
    ^               |
    +--no quorum----+        any phase but merging --the run ends--> ending --last round--> finished
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from farflung.protocol.coordinator.account import Account, add_work
from farflung.protocol.coordinator.cadence import Cadence
from farflung.protocol.coordinator.candidates import Candidates, Verdict
from farflung.protocol.coordinator.events import Action, Announce, Merge, RecordAction, RollBack
from farflung.protocol.coordinator.grace import Grace, interval_s
from farflung.protocol.coordinator.interval import most_rounds
from farflung.protocol.coordinator.membership import Membership
from farflung.protocol.coordinator.snapshots import ExtraSnapshots
from farflung.protocol.liveness import patience_s
from farflung.protocol.outer_rates import Circumstances
from farflung.protocol.staleness import MAX_AGE
from farflung.protocol.work import run_share
from farflung.schema.control import AdminAction, ControlState
from farflung.schema.messages import Abandoned, Call, Forecast, Obstacle, Phase, RoundView
from farflung.schema.records import Commit, Rejected

REPEAT_S = 1.0
LAST_ROUND_S = 30.0
DRAIN_S = 1.0
"""With two steps more, the time in which every learner that is stepping hears that nothing is left to train."""
STRIKES = 3
LOCKSTEP_PATIENCE = 2
"""Lockstep goes on without a member that cannot answer, but only after this many times the usual patience."""


@dataclass
class Shared:
    """What all the rounds of one synchronizer see."""

    control: ControlState
    membership: Membership
    account: Account
    late: Counter[str]
    next_call: int

    def forecast(self, doubtful: Collection[str] = ()) -> Forecast | None:
        membership = self.membership
        names = membership.counted_on.difference(doubtful)
        beats = [membership.members[name].heartbeat for name in sorted(names)]
        return self.account.forecast(self.control.generation, beats, membership.live - names, membership.plan())


def _learners(count: int) -> str:
    return f"{count} more learner{'' if count == 1 else 's'}"


class Round:
    def __init__(self, head: Commit, fragments: int, shared: Shared) -> None:
        self.index, self._fragments, self._shared = head.fragment, fragments, shared
        self._cadence = Cadence(self.index, fragments, shared.membership)
        self._awaited_since: dict[str, float] = {}
        self._grace = Grace()
        self._strikes: Counter[str] = Counter()
        self._calls: deque[tuple[int, float]] = deque(maxlen=8)
        self._seen = {
            name: (incarnation, notice.serial)
            for name, (incarnation, notice) in shared.membership.notices[self.index].items()
            if notice.base < head.version
        }
        self._snapshots = ExtraSnapshots()
        """For each learner that is stuck, its incarnation and version when the fragment was repaired for it."""
        self._call = 0
        self._ending: tuple[int, float] | None = None
        """The position of the run's end, and until when we wait for the learners' last work."""
        self._sealing = False
        self._called_at = self._closed_at = self._repeat_at = 0.0
        self._open(head)

    def _open(self, head: Commit) -> None:
        self.head = head
        self.candidates = Candidates(self.index, head.version, {entry.learner for entry in head.unread})
        self._phase: Phase = "training"
        self._reason = "is training"
        self._obstacle: Obstacle | None = None
        self._missing: set[str] = set()
        self._quorum_at: float | None = None
        self._window_s: float | None = None
        self._in_time_until = 0.0
        """The latest deadline of this call. An answer may shrink the window, but is checked and merged all the same."""
        self._abandoned: Announce | None = None
        self._rejected: deque[Rejected] = deque(maxlen=64)
        self._unread: tuple[Rejected, ...] = ()
        """Of the last call, if it ended without a commit."""
        self._late: set[str] = set()

    def committed(self, commit: Commit, now: float) -> None:
        membership = self._shared.membership
        if self._quorum_at is not None:
            self._grace.saw_round(self._quorum_at - self._called_at, now - self._closed_at, membership.live)
        self._seen = {name: seen for name, seen in self._seen.items() if name in membership.members}
        self._strikes = Counter({name: n for name, n in self._strikes.items() if name in membership.members})
        self._cadence.committed()
        self._shared.account.see(commit, self._fragments)
        self._repeat_at = now
        self._open(commit)

    def decide(self, now: float) -> Iterator[Action]:
        control = self._shared.control
        if self._phase == "merging":
            return
        self._obstacle = None
        if control.rollback and control.generation > self.head.generation:
            self._enter("merging", f"returns to checkpoint {control.rollback.name}")
            self._quorum_at = None
            yield RollBack(self.index, self.head.version, control, control.rollback, self._reason)
            return
        self._take_notices(now)
        if control.end is None or self.index not in control.sealed:
            yield from self.candidates.fetches(now)
            self.candidates.give_up_on_slow_fetches(now, control.settings.learner_timeout_s)
        yield from self._snapshots.decide(self.head, self._shared.membership, self._shared.control)
        if control.end:
            yield from self._last_round(now, control.end.position)
            return
        if self._phase in ("ending", "finished"):
            self._enter("training", "is training again")
        if control.settings.mode == "lockstep":
            yield from self._lockstep(now)
        else:
            if self._phase == "training":
                self._call_if_due(now)
            if self._phase != "training":
                yield from self._gather(now)
        self._note_awaited(now)
        yield from self._repeat(now)

    def _note_awaited(self, now: float) -> None:
        """A learner that stops training, or restarts, starts with a clean slate."""
        missing = dict.fromkeys(self._missing, now) if self._phase != "training" else {}
        working = self._shared.membership.working
        self._awaited_since = {name: at for name, at in (missing | self._awaited_since).items() if name in working}

    def stranded(self) -> set[str]:
        """Departing learners whose work waits for a quorum that is not there."""
        waiting = self.candidates.latest if self._obstacle == "quorum" else ()
        return {name for name in waiting if self._shared.membership.departing(name)}

    def doubtful(self, now: float) -> set[str]:
        """Learners whose work does not get here: it could not be read, or it has long been awaited."""
        limit_s = patience_s(self._shared.control.settings) + 2 * self._grace.longest_answer_s()
        overdue = {name for name, since in self._awaited_since.items() if now - since > limit_s}
        return overdue | {entry.learner for entry in (*self.head.unread, *self._unread)}

    def view(self, now: float, waited_s: float) -> RoundView:
        left_s = None
        if self._phase == "grace" and self._quorum_at is not None and self._window_s is not None:
            left_s = max(0.0, self._quorum_at + self._window_s - now)
        return RoundView(
            fragment=self.index,
            version=self.head.version,
            phase=self._phase,
            reason=f"fragment {self.index} {self._reason}",
            blocked=self._obstacle is not None,
            obstacle=self._obstacle,
            waited_s=waited_s,
            answered=tuple(sorted(self.candidates.latest)),
            missing=tuple(sorted(self._missing)) if self._phase != "training" else (),
            rejected=tuple(self._rejected),
            unread=self._unread,
            grace_s=self._window_s if left_s is not None else None,
            grace_left_s=left_s,
        )

    def _enter(self, phase: Phase, reason: str) -> None:
        self._phase, self._reason = phase, reason

    def _verdict(self) -> Verdict:
        return self.candidates.judge(self._shared.control, self.head.sizes)

    def _take_notices(self, now: float) -> None:
        for name, (incarnation, notice) in self._shared.membership.notices[self.index].items():
            if notice.base > self.head.version or self._seen.get(name, (-1, -1)) >= (incarnation, notice.serial):
                continue
            self._seen[name] = (incarnation, notice.serial)
            self._awaited_since.pop(name, None)
            for call, called_at in self._calls:
                if call == notice.call:
                    self._grace.saw_answer(name, now - called_at)
            if notice.base == self.head.version and notice.age <= min(MAX_AGE, notice.base):
                self.candidates.add(name, incarnation, notice, now)
            elif not any(entry.ref.key.endswith(f".{notice.nonce}") for entry in self.head.merged):
                self._late.add(name)
                self._shared.late[name] += 1

    def _deserted(self) -> bool:
        """Whether the last learner is leaving, with work that nobody is left to make up a quorum for."""
        membership = self._shared.membership
        if membership.working or membership.unsure or not all(map(membership.departing, membership.live)):
            return False
        return any(map(membership.departing, self.candidates.weighty(self._shared.control)))

    def _quorum(self) -> int:
        """A draining learner with nothing to add has answered, as far as it can."""
        control = self._shared.control
        empty_handed = self._shared.membership.draining.difference(self.candidates.weighty(control))
        return 1 if self._deserted() else max(1, control.settings.quorum - len(empty_handed))

    def _drained(self) -> list[float]:
        """When each contribution came whose learner now only waits for it to merge."""
        draining = self._shared.membership.draining
        candidates = (one for name, one in self.candidates.latest.items() if name in draining)
        return [one.arrived_at for one in candidates if one.ref and not one.passed_over]

    def _uninformed(self, learners: Collection[str]) -> set[str]:
        """Those who still offer work for an older version. They may have more to send once they hear of this one."""
        members = self._shared.membership.members
        offers = ((name, notice) for name in learners for notice in members[name].heartbeat.notices)
        return {name for name, notice in offers if notice.fragment == self.index and notice.base < self.head.version}

    def _drain_s(self) -> float:
        """How long draining learners wait for the others to drain too, so that one round can take the work of all."""
        membership = self._shared.membership
        steps_s = (membership.members[name].heartbeat.mean_step_s for name in membership.weighted)
        return DRAIN_S + 2 * max(steps_s, default=0.0)

    def _hopeless(self) -> set[str]:
        """Learners that missed the last round, and whose trouble goes on. A round with its quorum does not wait."""
        return self._shared.membership.unable.intersection(self.head.absent)

    def _failure(self) -> Obstacle | None:
        """Why the last call ended without a commit, if it did."""
        if self._abandoned is None:
            return None
        return "unreadable" if self._unread else "nothing usable"

    def _shortfall(self) -> str | None:
        """Why no call could reach the quorum, if none could."""
        membership, control = self._shared.membership, self._shared.control
        able = membership.weighted | membership.draining | self.candidates.weighty(control).keys()
        short = self._quorum() - len(able)
        if short <= 0:
            return None
        if membership.working and not membership.weighted:
            return "cannot merge: the total weight is zero, as every training learner has weight 0"
        return f"waits for {_learners(short)}"

    def _left_behind(self) -> list[str]:
        """Learners that have stopped working, and whose last work no round has considered yet."""
        candidates = self.candidates.weighty(self._shared.control)
        return [
            name
            for name in candidates
            if name not in self._shared.membership.working and not candidates[name].passed_over
        ]

    def _call_if_due(self, now: float) -> None:
        shared, membership = self._shared, self._shared.membership
        if shortfall := self._shortfall():
            self._reason, self._obstacle = shortfall, None if membership.unsure else "quorum"
            return
        urgent = self._deserted() or (self._left_behind() and len(membership.weighted) < shared.control.settings.quorum)
        if drained := self._drained():
            urgent = not membership.weighted or now >= min(drained) + self._drain_s()
        # Answers that we never called for: the last owner went away in mid-round.
        orphaned = self._cadence.fresh and any(
            o.notice.call and not o.notice.age for o in self.candidates.latest.values()
        )
        steps_left = self._cadence.steps_left(shared.control.settings, self.head)
        if steps_left > 0 and not urgent and not orphaned:
            self._obstacle = self._failure()
            self._reason = self._abandoned.reason if self._abandoned else f"is due in {steps_left:.0f} steps"
            return
        shared.next_call += 1
        self._call, self._called_at, self._repeat_at = shared.next_call, now, now
        self._cadence.called()
        self._calls.append((self._call, now))
        self._quorum_at, self._in_time_until = None, now
        self._enter("called", "is due")

    def _gather(self, now: float) -> Iterator[Action]:
        membership, control = self._shared.membership, self._shared.control
        candidates = self.candidates.latest
        self._missing = membership.working - self.candidates.answering(self._call, self._called_at)
        self._missing |= self._uninformed(membership.draining)
        unchecked = [candidate for candidate in candidates.values() if candidate.unchecked]
        all_in = not self._missing and not unchecked and not membership.unsure
        short = self._quorum() - self.candidates.usable(control, self.head.sizes)
        if short > 0:
            self._quorum_at = None
            self._enter("called", f"waits for {_learners(short)}")
            if all_in:
                yield from self._abandon(now, self._verdict())
            return
        if self._quorum_at is None:
            self._quorum_at = now
        awaited = self._missing - self._hopeless()
        waiting = self.candidates.in_flight(self._call) & membership.working
        if control.settings.carries and self._is_young(now) and not self._drained():
            # While only old work is in, nobody has steps in flight.
            self._quorum_at = max(self._quorum_at, min((candidates[name].arrived_at for name in waiting), default=now))
        quorum_s = self._quorum_at - self._called_at
        self._window_s = self._grace.window_s(control.settings, membership, awaited, waiting, quorum_s)
        if self._drained():  # the steps of those who wait would else bound it
            self._window_s = min(self._window_s, self._drain_s() + 2 * self._grace.longest_answer_s())
        deadline = self._quorum_at + self._window_s
        self._in_time_until = max(self._in_time_until, deadline)
        if all_in:
            yield from self._close(now, self._verdict(), "every learner answered")
        elif not awaited and not unchecked and not membership.unsure:
            yield from self._close(now, self._verdict(), "every learner that is able to answered")
        elif awaited and now >= deadline and not any(one.arrived_at <= self._in_time_until for one in unchecked):
            for name in awaited:
                self._grace.saw_silence(name, now - self._called_at)
            yield from self._close(now, self._verdict(), f"the grace window of {self._window_s:.2f} s ran out")
        elif awaited:
            self._enter("grace", f"has its quorum, and gives {_learners(len(awaited))} time")
        else:
            self._enter("grace", "has its quorum, and is checking the last answers")

    def _is_young(self, now: float) -> bool:
        return now - self._called_at < interval_s(self._shared.control.settings, self._shared.membership)

    def _lockstep(self, now: float) -> Iterator[Action]:
        membership, control, candidates = self._shared.membership, self._shared.control, self.candidates.latest
        done = self._call if self._abandoned else 0
        fresh = {name: candidate.notice.call for name, candidate in candidates.items() if candidate.notice.call > done}
        if not fresh and not membership.working:
            behind = self.candidates.weighty(control) if self._deserted() else self._left_behind()
            fresh = dict.fromkeys(behind, max(done, self.head.slot) + 1)
        if not fresh:
            shortfall = self._shortfall()
            self._enter("training", shortfall or (self._abandoned.reason if self._abandoned else "is training"))
            self._obstacle = "quorum" if shortfall else self._failure()
            return
        if self._phase == "training":
            self._called_at = now
        slot = min((call for name, call in fresh.items() if name in membership.working), default=max(fresh.values()))
        self._missing = {
            name
            for name in membership.working - fresh.keys()
            if min(membership.members[name].heartbeat.slots[self.index : self.index + 1], default=0) <= slot
        }
        overdue = now - self._called_at > LOCKSTEP_PATIENCE * patience_s(control.settings)
        excused = self._missing & (membership.unable if overdue else self._hopeless())
        waiting = len(self._missing - excused) + sum(candidate.unchecked for candidate in candidates.values())
        self._enter("called", f"waits for {_learners(waiting)}")
        if waiting or membership.unsure:
            return
        verdict = self._verdict()
        if len(verdict.merged) >= self._quorum():
            self._call = slot
            yield from self._close(now, verdict, f"every member {'that is able to ' if excused else ''}answered")
        elif (short := self._quorum() - len(membership.working - excused | fresh.keys())) > 0:
            self._reason, self._obstacle = f"waits for {_learners(short)}", "quorum"
        else:
            self._call = slot
            yield from self._abandon(now, verdict)

    def _last_round(self, now: float, end: int) -> Iterator[Action]:
        """Learners send their work unasked when they see the end, so this waits for them to stop working.

        One whose earlier work was still on its way has more to send afterwards, so there may be a second.
        """
        control, membership = self._shared.control, self._shared.membership
        self._missing, self._quorum_at = membership.working - membership.stalled - self._hopeless(), None
        self._missing |= self._uninformed(membership.counted_on)
        if self.index in control.sealed:
            self._enter("finished", "has had its last round")
            return
        if self._ending is None or self._ending[0] != end:
            self._ending = (end, now + LAST_ROUND_S + 2 * self._grace.longest_answer_s())
            self._called_at, self._repeat_at, self._sealing = now, now, False
        self._enter("ending", f"waits for the last work of {_learners(len(self._missing))}")
        if not self._sealing:
            beats = {name: membership.members[name].heartbeat for name in self._missing | membership.counted_on}
            patient = now < self._ending[1] + 2 * max((beat.mean_step_s for beat in beats.values()), default=0.0)
            unchecked = any(candidate.unchecked for candidate in self.candidates.latest.values())
            verdict = self._verdict()
            if unchecked or (patient and (self._missing or membership.unsure)):
                yield from self._repeat(now)
                return
            if verdict.merged and (patient or self.head.final != end):
                yield from self._close(now, verdict, "the last round", final=end)
                return
            if patient and any(beat.unsent for beat in beats.values()):
                yield from self._repeat(now)
                return
            self._sealing = True
        # The end's checkpoint is taken with the seal of fragment 0, so that one comes last.
        if self.index or len(control.sealed) == self._fragments - 1:
            reason = f"fragment {self.index} has no more work to merge"
            yield RecordAction(AdminAction(action="seal", fragment=self.index, since=end, reason=reason))

    def _close(self, now: float, verdict: Verdict, reason: str, final: int = 0) -> Iterator[Action]:
        shared, settings = self._shared, self._shared.control.settings
        self._enter("merging", f"is merging: {reason}")
        self._closed_at = now
        yield from self._strike(verdict)
        lockstep = settings.mode == "lockstep"
        paced = self._cadence.closed()
        membership, latest = shared.membership, self.candidates.latest
        last = bool(final) or (bool(self._drained()) and not membership.weighted)
        merged = [(one.learner, latest[one.learner].incarnation, latest[one.learner].notice) for one in verdict.merged]
        live = {name: membership.members[name].heartbeat.incarnation for name in membership.live}
        yield Merge(
            fragment=self.index,
            base=self.head.version,
            control=shared.control,
            merged=verdict.merged,
            rejected=(*self._rejected, *verdict.rejected),
            unread=verdict.unread,
            absent=tuple(sorted((self._missing | shared.membership.stalled) - self.candidates.latest.keys())),
            late=tuple(sorted(self._late)),
            sizes=verdict.sizes,
            work=add_work(self.head.work, merged, live),
            final=final,
            slot=max(self._call, self.head.slot + 1) if lockstep else 0,
            interval_steps=settings.sync_every if lockstep else 0.0 if last else paced,
            round_s=now - self._called_at,
            reason=reason,
            circumstances=self._circumstances(verdict, last),
        )

    def _circumstances(self, verdict: Verdict, last: bool) -> Circumstances:
        shared, settings = self._shared, self._shared.control.settings
        forecast = shared.forecast()
        done = forecast and run_share(forecast.total, settings.total_tokens, shared.membership.plan())
        learners = len(shared.membership.weighted | shared.membership.draining)
        return Circumstances(
            participation=shared.membership.participation(verdict.merged),
            last=last,
            rounds=most_rounds(settings, self.head.version, done or 0.0),
            run_steps=forecast.total.steps / max(1, learners) / done if forecast and done else math.inf,
            steps=sum(entry.share * entry.steps for entry in verdict.merged),
            usual_steps=max(settings.sync_every, self.head.interval_steps),
            age=min(entry.age for entry in verdict.merged),
            isotropic=sum(one.share for one in verdict.merged if self.candidates.latest[one.learner].notice.isotropic),
        )

    def _abandon(self, now: float, verdict: Verdict) -> Iterator[Action]:
        settings = self._shared.control.settings
        if verdict.rejected:
            cause = f"{verdict.rejected[0].learner} was rejected as {verdict.rejected[0].reason}"
        elif verdict.unread:
            cause = f"the work of {verdict.unread[0].learner} cannot be read: {verdict.unread[0].reason}"
        elif verdict.merged or not self.candidates.latest:
            cause = f"it needs {_learners(settings.quorum - len(verdict.merged))} with weight"
        else:
            cause = "the total weight was zero; check the learners' weights and the tokens= that they report"
        self._enter("training", f"committed nothing: {cause}")
        self._rejected.extend(verdict.rejected)
        self._unread = verdict.unread
        message = Abandoned(
            fragment=self.index, base=self.head.version, call=self._call, rejected=tuple(self._rejected)
        )
        self._abandoned, self._repeat_at = Announce(message, self._reason), now
        self._cadence.abandoned(settings)
        self.candidates.carry_over(verdict)
        yield from self._strike(verdict)

    def _strike(self, verdict: Verdict) -> Iterator[Action]:
        for entry in verdict.merged:
            self._strikes.pop(entry.learner, None)
        for rejected in verdict.rejected:
            self._strikes[rejected.learner] += 1
            if self._strikes[rejected.learner] >= STRIKES:
                del self._strikes[rejected.learner]
                reason = f"rejected {STRIKES} times running, last as {rejected.reason}"
                yield RecordAction(AdminAction(action="quarantine", name=rejected.learner, reason=reason))

    def _repeat(self, now: float) -> Iterator[Action]:
        if now < self._repeat_at or self._phase == "merging":
            return
        self._repeat_at = now + REPEAT_S
        ending = self._phase == "ending"
        if self._abandoned and not ending:
            yield self._abandoned
        if ending or (self._phase != "training" and self._shared.control.settings.mode == "decoupled"):
            call = Call(fragment=self.index, base=self.head.version, call=0 if ending else self._call, last=ending)
            yield Announce(call, self._reason)
