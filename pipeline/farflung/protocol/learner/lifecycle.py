"""A learner's way through its stages, from `join` to its goodbye. It moves only when the script hands it the model."""

import math
from collections.abc import Callable

from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Emit, SaveIfDue, SaveLastOptimizer, SaveLastState, Warn
from farflung.protocol.learner.heartbeats import Heartbeats
from farflung.protocol.learner.pacing import Decoupled, Lockstep
from farflung.protocol.learner.problems import Problems
from farflung.protocol.learner.progress import RunProgress
from farflung.protocol.learner.replica import ReplicaState
from farflung.protocol.learner.states import ANNOUNCED, HOLDING, Stage, move
from farflung.protocol.staleness import MAX_AGE

FINISH_S = 20.0
"""How long the step that finishes a learner may wait to capture its work."""
LAST_WEIGHTS_S = 3.0
"""Giving up on the last merge must not also cost the newest weights, so they get a little time of their own."""
GOODBYE_S = 2.0
PREEMPTED = "preempted"
"""The phase in the last heartbeat of a learner that a signal has made leave, so that a launcher can start it again."""
_AFTER_MERGING_S = LAST_WEIGHTS_S + GOODBYE_S
_SPARE_S = {Stage.COLLECTING: GOODBYE_S, Stage.SETTLING: GOODBYE_S - 0.5, Stage.SAYING_GOODBYE: 1.0}
"""What each stage must leave of a preempted learner's time for those after it. The others leave _AFTER_MERGING_S."""


class Lifecycle:
    def __init__(
        self, replica: ReplicaState, progress: RunProgress, heartbeats: Heartbeats, problems: Problems, emit: Emit
    ) -> None:
        self._replica, self._progress, self._heartbeats = replica, progress, heartbeats
        self._problems, self._emit = problems, emit
        self._lockstep = replica.control.settings.mode == "lockstep"
        self.pacing = (Lockstep if self._lockstep else Decoupled)(replica, emit)
        self.stage = Stage.JOINING
        self.holding = False
        """Whether the script's thread has to stay, and hand us the model again."""
        self.stop_reason: str | None = None
        """Once set, it never changes, and no more is sent on call."""
        self.stranded = False
        """Whether a synchronizer has said that our last work has to wait for more learners."""
        self._until = math.inf
        """When the present stage gives up, unless preemption brings that forward."""
        self._leaving_since = 0.0
        self._questions: list[int] = []
        """While catching up, what each fragment's copy has asked the store."""
        self._quarantine = ""
        self._cut_off = False
        self._turn, self._now = e.BetweenSteps(0, 0, math.inf), 0.0
        self._steps: dict[Stage, Callable[[], object]] = {
            Stage.CATCHING_UP: self._catch_up,
            Stage.AWAITING_START: self._await_start,
            Stage.READY: lambda: self._move("step"),
            Stage.TRAINING: self._train,
            Stage.PAUSED: self._stay_paused,
            Stage.RESUMING: self._resume,
            Stage.CUT_OFF: self._await_contact,
            Stage.FINISHING: self._send_last_work,
            Stage.SENDING: self._send_last_work,
            Stage.MERGING: self._await_merge,
            Stage.COLLECTING: self._collect,
            Stage.SETTLING: self._settle,
            Stage.SAYING_GOODBYE: self._say_goodbye,
        }

    def budget_is_spent(self, tokens: int) -> bool:
        return self._progress.budget_is_spent(tokens, self._problems.in_touch)

    def time_left_s(self) -> float:
        """Of the present stage, as of the last time that we had the model."""
        return min(self._until - self._now, self._turn.seconds_left - _SPARE_S.get(self.stage, _AFTER_MERGING_S))

    def request(self, request: e.Request, now: float) -> None:
        self._now, self.holding = now, True
        match request:
            case e.CatchUp():
                self._move("catch up")
                self._ask_store()
            case e.Join():
                self._move("join", "" if self._may_start() else "waiting for start_learners")
            case e.Leave(timeout_s):
                self._move("leave")
                self._leaving_since, self._until = now, now + timeout_s
                self._emit(SaveLastState("the learner is leaving, and this is the smallest thing to save"))
            case e.Close():
                self._move("close", PREEMPTED if self._turn.seconds_left < math.inf else "")
                self._until = now + 1.0

    def advance(self, turn: e.BetweenSteps, now: float) -> None:
        """Go through as many stages as can be done without waiting, up to one that gives the script its thread back."""
        self._turn, self._now, self.holding = turn, now, False
        self._replica.steps, self._replica.tokens = turn.steps, turn.tokens
        self._replica.end_retry_waits(now)
        while step := self._steps.get(before := self.stage):
            step()
            # Whether the saves are done is known only once the actions so far have been carried out.
            if self.stage in (before, Stage.READY, Stage.MERGING):
                break
        self.holding |= self.stage in HOLDING
        self._replica.accounts.renew_credit(turn.steps, turn.tokens, self._replica.control.settings.sync_every)

    def _move(self, trigger: str, phase: str = "") -> None:
        self.stage = move(self.stage, trigger)
        if self.stage in ANNOUNCED and trigger != "too late":
            self._heartbeats.announce(ANNOUNCED[self.stage], phase)

    def _ask_store(self) -> None:
        self._questions = [fragment.published.ask_store(self._now) for fragment in self._replica.fragments]

    def _catch_up(self) -> bool:
        copies = (fragment.published for fragment in self._replica.fragments)
        answered = all(copy.has_answered(question) for copy, question in zip(copies, self._questions, strict=True))
        if not answered or not self._replica.overwrite("the learner is catching up"):
            return False
        self.pacing.enter()
        self._move("caught up")
        return True

    def _may_start(self) -> bool:
        control = self._replica.control
        return control.settings.start_learners == 1 or control.started or control.end is not None

    def _await_start(self) -> None:
        if self._may_start():
            self._move("started")
            self._heartbeats.announce("ready")
            if reason := self._reason_to_stop():
                self.stop_reason = reason
                self._move("too late")

    def _reason_to_stop(self) -> str | None:
        if end := self._replica.control.end:
            return end.reason
        if self.budget_is_spent(self._turn.tokens):
            return "budget"
        if self._progress.data_is_used_up:
            return "data"
        return "preempted" if self._turn.seconds_left < math.inf else None

    def _stop_if_due(self) -> bool:
        if reason := self._reason_to_stop():
            self.stop_reason, self._until = reason, self._now + FINISH_S
            self._move("stop")
            if self._turn.seconds_left < math.inf:
                self._emit(SaveLastState("the learner is preempted, and this is the smallest thing to save"))
        return reason is not None

    def _train(self) -> None:
        replica, name = self._replica, self._replica.name
        if self._stop_if_due():
            return
        if replica.control.holds(name):
            self._quarantine = replica.control.quarantined.get(name, "")
            held = f"quarantined ({self._quarantine})" if self._quarantine else "paused"
            self._emit(Warn(f"{name} is {held} until `farflung resume {name}`"))
            self._move("hold")
            return
        if self._is_cut_off() and replica.control.settings.when_cut_off == "wait":
            self._move("cut off")
            return
        if not replica.aligned():
            if not replica.realign():
                self.holding = self._lockstep
                return
            self.pacing.enter()
        self.holding = not self.pacing.advance()
        if not self.holding:
            self._emit(SaveIfDue())

    def _is_cut_off(self) -> bool:
        """So long that its work will be too old to merge, if the others have gone on. It says so once."""
        replica, was_cut_off = self._replica, self._cut_off
        steps = max(map(replica.steps_in, replica.fragments))
        self._cut_off = not self._problems.in_touch and steps > MAX_AGE * replica.control.settings.sync_every
        if self._cut_off and not was_cut_off:
            waits = replica.control.settings.when_cut_off == "wait"
            then = (
                "It waits until it is back" if waits else "It trains on; `farflung set when_cut_off=wait` prevents that"
            )
            self._emit(Warn(f"nothing has merged for {steps} steps, which are lost if the run has gone on. {then}"))
        return self._cut_off

    def _await_contact(self) -> None:
        waits = self._replica.control.settings.when_cut_off == "wait"
        if not self._stop_if_due() and not (waits and self._is_cut_off()):
            self._move("back")

    def _stay_paused(self) -> None:
        replica = self._replica
        if not replica.control.holds(replica.name):
            replica.diverged = replica.diverged or self._quarantine
            self._move("release")
            self._ask_store()
        else:
            self._stop_if_due()

    def _resume(self) -> None:
        if not self._stop_if_due():
            self._catch_up()

    def _sealed(self) -> bool:
        return self._replica.control.finished(len(self._replica.fragments))

    def _may_not_send(self) -> bool:
        return self._replica.control.holds(self._replica.name) or not self._replica.aligned()

    def _send_last_work(self) -> None:
        """A finishing step only has to capture it. `leave` also waits for the uploads."""
        replica, leaving = self._replica, self.stage is Stage.SENDING
        done = self._may_not_send() or self._sealed()
        if not done:
            carried = [one for one in replica.fragments if one.behind and replica.control.settings.carries]
            adopted = [replica.adopt(fragment) for fragment in carried]
            for fragment in filter(replica.unsent, replica.fragments):
                replica.send(fragment, self.pacing.last_call(fragment), "this is the learner's last work")
            done = all(adopted) and not any(
                replica.unsent(one) or (leaving and one.uploading) for one in replica.fragments
            )
        if done or self.time_left_s() <= 0:
            if leaving:
                self._emit(SaveLastOptimizer(self.time_left_s()))
            self._move("sent")

    def _send_the_rest(self) -> bool:
        """A round may have closed on our earlier work. Then the steps since are carried over, and sent for the next."""
        replica = self._replica
        for fragment in replica.fragments if self.time_left_s() > 0 else ():
            if replica.left_over(fragment):
                replica.adopt(fragment)
            if replica.unsent(fragment):
                replica.send(fragment, self.pacing.last_call(fragment), "the last round closed without these steps")
        return not any(replica.left_over(one) or replica.unsent(one) or one.uploading for one in replica.fragments)

    def _merge_last_work(self) -> bool:
        """At the end of the run, everyone waits for the last round, so that all leave with the same weights."""
        if self._replica.control.end or self.budget_is_spent(self._turn.tokens) or self._progress.data_is_used_up:
            return self._sealed()
        if self._may_not_send() or self.stranded:
            return True
        if self._replica.control.settings.carries and not self._send_the_rest():
            return False
        return not any(one.latest and one.latest.ref and one.latest.may_merge for one in self._replica.fragments)

    def _await_merge(self) -> None:
        merged = self._merge_last_work()
        if (self._turn.saving or not merged) and self.time_left_s() > 0:
            self._emit(SaveIfDue("the last save goes up a part at a time"))
            return
        if not merged:
            why = str(self._problems) or "`farflung status` says what the round waits for"
            waited_s = self._now - self._leaving_since
            self._emit(Warn(f"leaving after {waited_s:.0f} s, before the last work has merged: {why}"))
        elif self.stranded:
            self._emit(
                Warn("too few learners remain for the quorum; the last work is stored, and merges when more join")
            )
        self._until = self._now + max(self.time_left_s(), LAST_WEIGHTS_S)
        self._move("merged")
        self._ask_store()

    def _collect(self) -> None:
        if not self._catch_up() and self.time_left_s() <= 0:
            self._emit(Warn("the store did not give the newest weights in time; the model holds the last that it gave"))
            self._until += 1.0
            self._move("gave up")

    def _settle(self) -> None:
        if self._replica.overwrite("the learner is leaving") or self.time_left_s() <= 0:
            self._move("settled")

    def _say_goodbye(self) -> None:
        if self._heartbeats.reported == "left" or self.time_left_s() <= 0:
            self._move("heard")
