"""What the leading rank does inside `run.step` and on leaving."""

import logging
import math
from collections.abc import Callable
from functools import partial

from farflung.core.messages import LearnerState
from farflung.learner.body import Body
from farflung.learner.exchange import Exchange
from farflung.learner.lane import Lane
from farflung.learner.mover import Mover
from farflung.learner.pacing import Decoupled, Lockstep
from farflung.learner.saving import Saver

log = logging.getLogger(__name__)

GLANCE_S = 0.1
PREEMPTED_LEAVE_S = 20.0
"""Spot instances give 30 s of notice or more."""
LAST_WORDS_S = 3.0


class Engine:
    def __init__(self, body: Body, exchange: Exchange, saver: Saver) -> None:
        self.exchange, self.accounts, self._saver, self._runtime = exchange, exchange.accounts, saver, exchange.runtime
        self._mover = Mover(body, exchange)
        self._lockstep = exchange.control.settings.mode == "lockstep"
        self._pacing = (Lockstep if self._lockstep else Decoupled)(exchange, self._mover)
        self.preempted: Callable[[], bool] = lambda: False
        self.stop_reason: str | None = None
        self._blocked_s = 0.0
        self._due_step: float = 0

    def wants(self, steps_ahead: int = 0) -> bool:
        """Whether a step needs `attend`. This is all that most steps cost."""
        return self.exchange.attention or self.accounts.steps + steps_ahead >= self._due_step or self._budget_is_spent()

    def take_blocked_s(self) -> float:
        """Time just spent paused or finishing, which says nothing about what a step costs."""
        seconds, self._blocked_s = self._blocked_s, 0.0
        return seconds

    def _budget_is_spent(self) -> bool:
        total = self.exchange.control.settings.total_tokens
        return total is not None and self.exchange.estimate.at_least(self.accounts.tokens) >= total

    def reason_to_stop(self) -> str | None:
        if end := self.exchange.control.end:
            return end.reason
        return "budget" if self._budget_is_spent() else "preempted" if self.preempted() else None

    def announce(self, state: LearnerState, phase: str = "") -> None:
        self.accounts.state, self.accounts.phase = state, phase
        self.exchange.beat()

    def _glance(self, seconds: float = GLANCE_S) -> None:
        self._runtime.wait(self.exchange.changed, seconds)
        self.exchange.changed.clear()
        if self.exchange.fatal:
            raise self.exchange.fatal

    def wait_until(self, condition: Callable[[], object], deadline: Callable[[], float]) -> bool:
        while not condition():
            if (left_s := deadline() - self._runtime.now()) <= 0:
                return False
            self._glance(min(GLANCE_S, left_s))
        return True

    def catching_up(self) -> Callable[[], bool]:
        """Starts fetching the newest versions. The returned call puts them in the model once they are there."""
        lanes = self.exchange.lanes
        fetched = [self.exchange.downloads.refresh(lane) for lane in lanes]

        def arrived() -> bool:
            if not all(done() for done in fetched) or not self._mover.adopt(lanes, overwrite=True):
                return False
            self._pacing.enter()
            return True

        return arrived

    def attend(self) -> None:
        exchange = self.exchange
        exchange.attention = False
        if exchange.fatal:
            raise exchange.fatal
        if self.stop_reason:
            return
        if self.accounts.state == "ready":
            self.announce("active")
        while not self._advance():
            self._glance()
        self._due_step = min(self._pacing.due_step, self._saver.due_step)

    def _advance(self) -> bool:
        """False if a lockstep learner has to stay in this step."""
        exchange = self.exchange
        if exchange.control.holds(exchange.name):
            self._pause()
        if reason := self.reason_to_stop():
            self.stop_reason, began_at = reason, self._runtime.now()
            self._flush(lambda: began_at + PREEMPTED_LEAVE_S, until_posted=False)
            self._blocked_s += self._runtime.now() - began_at
            return True
        if not self._mover.aligned():
            if not self._mover.realign():
                exchange.attention = True
                return not self._lockstep
            self._pacing.enter()
        if not self._pacing.advance():
            return False
        self._saver.advance()
        return True

    def _pause(self) -> None:
        exchange, name, began_at = self.exchange, self.exchange.name, self._runtime.now()
        quarantine = exchange.control.quarantined.get(name)
        log.warning(
            "%s is %s until `farflung resume %s`", name, f"quarantined ({quarantine})" if quarantine else "paused", name
        )
        self.announce("paused")
        while exchange.control.holds(name) and not self.reason_to_stop():
            self.wait_until(lambda: not exchange.control.holds(name) or self.reason_to_stop(), lambda: math.inf)
            arrived = self.catching_up() if not self.reason_to_stop() else None
            self._mover.diverged = self._mover.diverged or quarantine or ""
            self.wait_until(lambda: self.reason_to_stop() or (arrived and arrived()), lambda: math.inf)  # noqa: B023
        self.announce("active")
        self.accounts.stepped_at = None
        self._blocked_s += self._runtime.now() - began_at

    def _unsent(self, lane: Lane) -> bool:
        latest, steps = lane.latest, self._mover.steps(lane)
        return steps > 0 and not lane.behind and (latest is None or latest.steps < steps)

    def _flush(self, deadline: Callable[[], float], until_posted: bool) -> None:
        """Send all unsent work. The heartbeat says "leaving" once the notices are out."""
        exchange, mover = self.exchange, self._mover

        def sent() -> bool:
            if exchange.control.holds(exchange.name) or self._sealed() or not mover.aligned():
                return True
            lanes = exchange.lanes
            done = all([mover.send(lane, self._pacing.last_call(lane)) for lane in lanes if self._unsent(lane)])  # noqa: C419
            return done and not (until_posted and any(self._unsent(lane) or lane.uploading for lane in lanes))

        self.wait_until(sent, deadline)
        self.announce("leaving")

    def _sealed(self) -> bool:
        return self.exchange.control.finished(len(self.exchange.lanes))

    def _merged(self) -> bool:
        """At the end of the run, everyone waits for the last round, so that all leave with the same weights."""
        exchange = self.exchange
        if exchange.control.end or self._budget_is_spent():
            return self._sealed()
        if exchange.control.holds(exchange.name) or not self._mover.aligned():
            return True
        return not any(lane.latest and lane.latest.key and not lane.behind for lane in exchange.lanes)

    def leave(self, timeout_s: float) -> None:
        began_at = self._runtime.now()
        preempted_at = math.inf

        def deadline() -> float:
            nonlocal preempted_at
            if self.preempted():
                preempted_at = min(preempted_at, self._runtime.now())
            return min(began_at + timeout_s, preempted_at + PREEMPTED_LEAVE_S)

        self._flush(deadline, until_posted=True)
        saved = self._saver.finishing(deadline() - self._runtime.now())
        if not self.wait_until(lambda: saved() & self._merged(), deadline) and not self._merged():
            why = self.exchange.problem or "`farflung status` says what the round waits for"
            log.warning(
                "leaving after %.0f s, before the last work has merged: %s", self._runtime.now() - began_at, why
            )
        # Giving up on the merge must not also cost the newest weights, so they get a little time of their own.
        until = max(deadline(), self._runtime.now() + LAST_WORDS_S)
        if not self.wait_until(self.catching_up(), lambda: until):
            log.warning("the store did not give the newest weights in time; the model holds the last that it gave")
            self.wait_until(partial(self._mover.adopt, self.exchange.lanes, overwrite=True), lambda: until + 1)

    def close(self) -> None:
        """Say goodbye if the bus is there to hear it, and stop the threads."""
        exchange = self.exchange
        if exchange.fatal is None:
            self.announce("left")
            until = self._runtime.now() + 1.0
            while exchange.reported != "left" and self._runtime.now() < until:
                self._runtime.wait(exchange.changed, 0.02)
                exchange.changed.clear()
        self._saver.stop()
        self._mover.uploads.stop(LAST_WORDS_S)
        exchange.stop(0.5)
