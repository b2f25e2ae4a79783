"""What a learner says of itself, and which of that the others have been told."""

import math
from collections.abc import Sequence

from farflung.protocol.learner.actions import Emit, Hurry, Report, Warn
from farflung.protocol.learner.counters import Pace
from farflung.protocol.learner.events import Duty
from farflung.protocol.learner.leases import Leases
from farflung.protocol.learner.problems import Problems
from farflung.protocol.learner.progress import Progress
from farflung.protocol.learner.replica import ReplicaState
from farflung.protocol.learner.stagnation import ADVICE
from farflung.schema.messages import About, Heartbeat, LearnerState, Standstill

RISING_STEPS = 100
RUNNING_TOTAL = "tokens= has risen at every step, as a running total would; pass the tokens of that step alone"
NOT_MOVING = f"its weights are not moving; {ADVICE}"


class Heartbeats:
    def __init__(
        self,
        replica: ReplicaState,
        progress: Progress,
        leases: Leases,
        problems: Problems,
        emit: Emit,
        incarnation: int,
        now: float,
    ) -> None:
        self._replica, self._progress, self._leases = replica, progress, leases
        self._problems, self._emit = problems, emit
        self._incarnation, self._began_at = incarnation, now
        self.state: LearnerState = "joining"
        self._phase = ""
        self.reported: LearnerState | None = None
        """The state in the last heartbeat that went out. Nothing follows "left"."""
        self.about = About()
        self.seen_at = now
        """When the script's thread was last known to be with us. Idleness counts from then, or from its last step."""
        self._serial = 0
        self._posted_at = -math.inf
        self._told: dict[int, int] = {}
        """Each fragment's last notice that went out. Even a late one goes once, since it tells how long we took."""

    def announce(self, state: LearnerState, phase: str = "") -> None:
        self.state, self._phase = state, phase
        self._emit(Hurry("heartbeat", f"the learner is {state}"))

    def report(self, pace: Pace, has_model: bool, slots: Sequence[int], post_s: float, now: float) -> None:
        if self.reported == "left":
            return
        replica, state = self._replica, self.state
        fragments, table = replica.fragments, self._leases.table
        owing = []
        if state in ("draining", "leaving"):
            owing = [fragment for fragment in fragments if replica.owes(fragment)]
            # Rounds stop waiting for a learner in these states, so they must not go out ahead of its last notice.
            about_to_send = has_model and any(one.behind or replica.can_send(one) for one in owing)
            if about_to_send or any(fragment.uploading for fragment in fragments):
                state = "active"
        self._warn_while(pace.rising_steps >= RISING_STEPS, "tokens", RUNNING_TOTAL, now)
        self._warn_while(self._replica.stagnation.lasting, "moving", NOT_MOVING, now)
        # During an evaluation, the time since the last step says more than the usual step does.
        step_s = pace.step_s if pace.stepped_at is None or has_model else max(pace.step_s, now - pace.stepped_at)
        idle_s = now - max(self.seen_at, pace.stepped_at or -math.inf) if self.state in ("ready", "active") else 0.0
        stalest = min(fragments, key=lambda fragment: fragment.steps_at)
        times = {"elapsed_s": now - self._began_at, "held_s": pace.held_s, "longest_hold_s": pace.longest_hold_s}
        self._serial += 1
        heartbeat = Heartbeat(
            learner=self._replica.name,
            incarnation=self._incarnation,
            serial=self._serial,
            state=state,
            phase=self._phase,
            steps=pace.steps,
            tokens=pace.tokens,
            generation=replica.generation,
            useful=self._progress.useful(pace.steps, pace.tokens),
            unmerged=replica.examples.unmerged(pace.steps),
            unsent=bool(owing),
            flight_steps=self._replica.flight_steps,
            step_s=step_s,
            mean_step_s=pace.step_s,
            idle_s=max(0.0, idle_s),
            tokens_per_s=pace.tokens_per_step / step_s if step_s and self.state == "active" else 0.0,
            loss=pace.loss if pace.loss is not None and math.isfinite(pace.loss) else None,
            notices=tuple(
                one.notice
                for one in fragments
                if one.notice and (one.awaits_commit or self._told.get(one.index) != one.notice.serial)
            ),
            slots=tuple(slots),
            plan=table.plan if table else None,
            repeats=table.repeats if table else 0,
            about=self.about,
            totals=self._replica.accounts.totals(
                pace.steps, pace.tokens, **{key: max(0.0, s) for key, s in times.items()}
            ),
            faults=self._problems.faults(now),
            stuck=tuple((one.index, one.published.commit.version) for one in fragments if one.published.refusals),
            snapshots_wanted={
                one.index: one.published.snapshot_wanted for one in fragments if one.published.snapshot_wanted
            },
            standstill=Standstill(
                fragment=stalest.index,
                version=stalest.adopted.version,
                seconds=max(0, pace.steps - stalest.steps_at) * pace.step_s,
            ),
        )
        self._emit(Report(heartbeat, state != self.reported or state == "joining" or now - self._posted_at >= post_s))

    def _warn_while(self, wrong: bool, duty: Duty, message: str, now: float) -> None:
        if not wrong:
            self._problems.worked(duty)
        elif self._problems.note(duty, message, now):
            self._emit(Warn(message))

    def sent(self, heartbeat: Heartbeat, posted: bool, now: float) -> None:
        self.reported = heartbeat.state
        self._told |= {notice.fragment: notice.serial for notice in heartbeat.notices}
        self._posted_at = now if posted else self._posted_at
