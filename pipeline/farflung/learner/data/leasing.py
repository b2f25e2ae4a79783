"""The thread that keeps a learner's lease in the bucket. It decides nothing, and exists only on the leading rank."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress

from farflung.learner.driver import Driver
from farflung.learner.io.reporting import report_failures
from farflung.ledger.data_chain import data_at, newest_data
from farflung.protocol.data.absence import Absence, Absent
from farflung.protocol.data.holder import Holder, Proposal
from farflung.protocol.learner import events as e
from farflung.protocol.learner.polling import QUIET_S
from farflung.schema import keys
from farflung.schema.data import DataPlan, DataRecord
from farflung.schema.errors import FarflungError, UsageError

log = logging.getLogger(__name__)

GLANCE_S = 0.1
LAST_WRITE_S = 1.5

Ticket = tuple[int, list[int]]
"""A draw's number, and its positions."""


class Leasing:
    """`holder` may be used by whoever has the `lock`, which is never held over I/O."""

    def __init__(self, driver: Driver, plan: DataPlan, draw_size: int) -> None:
        self._driver, self._ledger, self._runtime = driver, driver.ledger, driver.ledger.runtime
        self.holder = Holder(driver.name, driver.incarnation, plan, draw_size, self._runtime.now())
        self.holder.learners = driver.settings().start_learners
        self.lock, self._changed = threading.Lock(), self._runtime.event()
        self._wish, self._absence, self._absent, self._judged_at = plan, Absence(), Absent(), -math.inf
        self._undecided: tuple[Proposal, DataRecord] | None = None
        self._answered_at, self._failing, self._waiting = self._runtime.now(), False, False
        self._refusal: UsageError | None = None
        self._exchanges, self._asked, self._mark = 0, True, (0, 0)
        self._worker = self._runtime.spawn("data", self._turn)
        self._wait(lambda: self._exchanges > 0 or self._refusal is not None or self._failing)
        if self._refusal:
            self._worker.stop()
            raise self._refusal
        if (theirs := self.holder.state.plan) != plan:
            log.warning("the run's data is planned as (%s), so this learner follows that and not (%s)", theirs, plan)

    def _resting(self) -> bool:
        """A learner that does not train, as in a pause, needs no news of the others."""
        control, mark = self._driver.protocol.replica.control, self._mark
        self._mark = (self._driver.counters.steps, control.position)
        with self.lock:
            busy = self._asked or self._waiting or self._failing or self._undecided or self.holder.wants_exchange
        if not busy and self._mark == mark and self._runtime.now() - self._answered_at < 4 * QUIET_S:
            return True
        self._asked = False
        return False

    def _wake(self) -> None:
        self._asked = True
        self._worker.wake()

    def _turn(self) -> float:
        if self._resting():
            return self._runtime.timing.poll_s
        try:
            again = self._exchange()
        except UsageError as error:
            self._refusal, again = error, False
        except Exception as error:
            report_failures(self._driver.tell, "data")(error)
            self._failing, again = True, False
        else:
            self._answered_at, self._failing = self._runtime.now(), False
            self._exchanges += not again
            self._driver.tell(e.DataRead(self.holder.state.progress, self._waiting))
        self._changed.set()
        if again:  # a random pause, so that the learners which collided do not do so again
            self._asked = True
            return int(self._runtime.nonce()[:2], 16) / 25_000
        return min(self._runtime.timing.poll_s, 2 * GLANCE_S if self._waiting else math.inf)

    def _exchange(self) -> bool:
        """Returns whether to go again at once. A write whose fate is unknown is repeated until it is known."""
        if self._undecided is None and (proposal := self._propose()):
            run, nonce, name = self._ledger.manifest.run, self._runtime.nonce(), self._driver.name
            record = DataRecord(run=run, nonce=nonce, learner=name, reason=proposal.reason, state=proposal.state)
            self._undecided = proposal, record
        if self._undecided is None:
            return False
        proposal, record = self._undecided
        landed = self._ledger.write_once(keys.data_record(record.state.number), record)
        self._undecided, rewinds = None, proposal.state.generation > self.holder.state.generation
        if landed:
            log.debug("data record %d: %s", record.state.number, record.reason)
            with self.lock:
                self.holder.landed(proposal, self._runtime.now())
        return rewinds or not landed

    def _propose(self) -> Proposal | None:
        holder, control = self.holder, self._driver.protocol.replica.control
        state = newest_data(self._ledger, holder.state) or holder.state
        check_plan(state.plan, self._wish)
        if control.rollback and control.generation > state.generation:
            number = control.rollback.data_record
            pinned = data_at(self._ledger, number) if number else None
            with self.lock:
                holder.see(state)
                return holder.rewind(pinned, control.generation)
        if state.leases.keys() - {self._driver.name} and self._runtime.now() - self._judged_at >= 0.5:
            board = None
            with suppress(FarflungError):  # the heartbeat reports that Redis is away
                board = self._driver.channel.learners()
            self._judged_at = self._runtime.now()
            self._absent = self._absence.judge(state, board, control, self._judged_at)
        absent, self._absent = self._absent, Absent()  # a verdict holds only for the state that it was made on
        merged = self._driver.settled_steps()
        with self.lock:
            holder.see(state)
            holder.merged(merged)
            return holder.propose(absent, control.end is not None, self._runtime.now())

    def _wait(self, done: Callable[[], object], timeout_s: float = math.inf) -> None:
        until = self._runtime.now() + timeout_s
        while True:
            self._changed.clear()
            if done() or self._runtime.now() >= until:
                return
            self._changed.wait(GLANCE_S)

    def _store_is_away(self, asked_at: float) -> bool:
        silence_s = self._runtime.now() - max(asked_at, self._answered_at)
        return self._failing or silence_s > self._driver.settings().learner_timeout_s / 2

    def _reason_to_stop(self) -> str | None:
        driver = self._driver
        if error := self._refusal or driver.protocol.problems.fatal:
            raise error
        if end := driver.protocol.replica.control.end:
            return end.reason
        return "preempted" if driver.seconds_left() < math.inf else None

    def draw(self, fewest: int) -> Ticket | None:
        """None if nothing is left to lease just now. It waits only if the store answers slower than we train."""
        asked_at = self._runtime.now()
        while True:
            self._changed.clear()
            with self.lock:
                ticket, more = self.holder.draw(fewest), self.holder.more_to_lease
                if ticket is None and more and self._store_is_away(asked_at):
                    ticket = self.holder.draw_repeats()
                if self.holder.wants_exchange and not self._failing:
                    self._worker.wake()
            if ticket or not more or self._reason_to_stop():
                return ticket
            self._changed.wait(GLANCE_S)

    def await_more(self) -> str | None:
        """Wait while others train the last of the data, since one may be lost. Returns why to stop, if that is so.

        In lockstep the others would wait for us in turn, so there a learner stops once it has said what it trained.
        """
        holder, lockstep, exchanges = self.holder, self._driver.settings().mode == "lockstep", self._exchanges
        with self.lock:
            holder.step(self._driver.counters.steps + 1)  # the script cannot step until it has its next batch
        self._waiting = True
        self._worker.wake()
        try:
            while not (reason := self._reason_to_stop()):
                self._changed.clear()
                current = holder.state.generation >= self._driver.protocol.replica.control.generation
                if holder.has_ahead or holder.more_to_lease:
                    return None
                if (current and holder.state.progress.used_up) or (lockstep and self._exchanges > exchanges + 1):
                    return "data"
                self._changed.wait(GLANCE_S)
            return reason
        finally:
            self._waiting = False

    def report(self) -> str | None:
        """Tell the chain what has been trained. Returns "data" if that was the last of it."""
        exchanges = self._exchanges

        def told() -> bool:
            self._wake()
            return self._exchanges > exchanges + 1 or self._failing

        self._wait(told, LAST_WRITE_S)
        return "data" if self.holder.state.progress.used_up else None

    def step(self, steps: int) -> None:
        with self.lock:
            self.holder.step(steps)
            if self.holder.wants_exchange and not self._failing:
                self._worker.wake()

    def leave(self) -> None:
        with self.lock:
            self.holder.leave()
        self._wake()

    def close(self, merged: bool) -> None:
        """If this last write fails, the others take the lease back as they would a lost learner's."""
        steps = math.inf if merged else self._driver.settled_steps()
        with self.lock:
            self.holder.merged(steps)
            self.holder.close()
        self._wake()
        within_s = min(LAST_WRITE_S, self._driver.seconds_left() - 1.0)
        self._wait(lambda: self.holder.holds_nothing or self._failing, within_s)
        self._worker.stop()


def check_plan(theirs: DataPlan, ours: DataPlan) -> None:
    if (theirs.length, theirs.shards) != (ours.length, ours.shards):
        run, here = (f"{plan.length:,} {'shards' if plan.shards else 'examples'}" for plan in (theirs, ours))
        raise UsageError(
            f"the run's data set has {run}, and this one has {here}; "
            "give every learner the same data set, or start a new run"
        )
