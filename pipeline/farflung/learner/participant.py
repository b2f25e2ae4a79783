"""One rank's part in a run, from the end of `join` to its goodbye. Every rank goes the same way through it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from farflung.learner.driver import Driver
from farflung.learner.first_batches import FirstBatches, SameDataCheck
from farflung.learner.model.change_detector import ChangeDetector
from farflung.learner.rank import Rank
from farflung.learner.ranks.messages import Occasion, Outlook, Vote
from farflung.learner.ranks.votes import Votes
from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Draw
from farflung.protocol.learner.leases import Supply
from farflung.schema.data import DataPlan
from farflung.schema.errors import ModelMismatchError, UsageError

log = logging.getLogger(__name__)

FEWEST_EMPTY_STEPS = 4
SCALER_STEPS = 64
"""A GradScaler that has not found its scale after this many halvings never will."""


class Participant:
    """`driver` exists on the leading rank alone. `cleanup` ends all that `join` has started."""

    def __init__(self, rank: Rank, driver: Driver | None, name: str, steps: int, cleanup: ExitStack) -> None:
        self._rank, self._maybe_driver, self._name, self.steps, self.cleanup = rank, driver, name, steps, cleanup
        self.replica, self._ranks = rank.replica, rank.replica.ranks
        self._votes = Votes(self._ranks, name)
        self._changes = ChangeDetector(self.replica.model, self.replica.optimizers)
        self.unread_tokens: Callable[[], int] = lambda: 0
        """Those that are still on their device. It waits for them."""
        self.on_outlook: Callable[[], None] = lambda: None
        self._first_step = steps
        self.scaled = False
        """Whether a GradScaler may skip steps."""
        self.open = True
        self.mismatch: ModelMismatchError | None = None
        self._first_batches = FirstBatches(self.replica.model.roots) if driver else None
        if self._first_batches:
            cleanup.callback(self._first_batches.close)
        self._meet(lambda driver: None)

    @property
    def _driver(self) -> Driver:
        assert self._maybe_driver is not None, "only the leader does this"
        return self._maybe_driver

    @property
    def stop_reason(self) -> str | None:
        """One rank may stop at once on SIGTERM. Several must wait for the step on which all do."""
        preempted = self._ranks.size == 1 and self._ranks.preemption.noticed
        return self.outlook.stop_reason or ("preempted" if preempted else None)

    def _vote(self, occasion: Occasion, tokens: int, loss: float | None = None, change: str = "") -> Vote:
        counted = tokens if self.replica.shard_map.counts_tokens else 0
        return Vote(occasion, counted, loss, change, self._ranks.preemption.age_s)

    def step(self, tokens: int, loss: float | None) -> None:
        began_at = self._ranks.runtime.now()
        self.steps += 1
        self._ranks.attend_device()
        if self.steps >= self._changes.due_step:
            self._changes.advance(self.steps)
        vote = self._vote("step", tokens, loss, self._changes.error)
        outlook = self._votes.step(vote, partial(self._count_step, began_at))
        if outlook.meet:
            self._meet(Driver.attend)
        else:
            self._show(outlook)
        if self._maybe_driver:
            self._maybe_driver.step_took(self._ranks.runtime.now() - began_at)

    def _show(self, outlook: Outlook) -> None:
        self.outlook = outlook
        self._ranks.preemption.notice_age(outlook.signal_age_s)
        self.on_outlook()

    def _count_step(self, now: float, votes: list[Vote]) -> Outlook:
        driver = self._driver
        driver.counters.step(now)
        self._count(votes)
        if self._first_batches:
            self._note_first_batches(self._first_batches.step())
        alarm = any(vote.change for vote in votes) or self._earns_nothing()
        return driver.outlook(self._votes.lag, self._votes.lag, alarm)

    def _count(self, votes: list[Vote]) -> None:
        """One vote of each rank."""
        counters, tokens = self._driver.counters, sum(vote.tokens for vote in votes)
        if votes and votes[0].occasion == "step":
            counters.count(tokens)
        elif tokens:
            counters.tokens, counters.empty_steps = counters.tokens + tokens, 0
        losses = [vote.loss for vote in votes if vote.loss is not None]
        if losses:  # in a pipeline, only the last stage knows one
            counters.loss = sum(losses) / len(losses)

    def _note_first_batches(self, digest: str | None) -> None:
        driver = self._driver
        if digest is not None:
            self._first_batches = None
        if digest:
            about = driver.about.model_copy(update={"first_batches": digest})
            check = SameDataCheck(self._ranks.runtime, driver.channel, self._name, about, driver.tell)
            self.cleanup.callback(check.worker.stop)

    def _earns_nothing(self) -> bool:
        limit = max(self._driver.settings().sync_every, SCALER_STEPS if self.scaled else FEWEST_EMPTY_STEPS)
        return self._driver.counters.empty_steps >= limit

    def _no_tokens(self) -> UsageError:
        cause = "the script passed tokens=0; pass the tokens of each step, or give a trainer's callback count_tokens="
        if self.scaled:
            cause = f"GradScaler skipped every one, as the gradients are not finite, or {cause}"
        steps = self._driver.counters.empty_steps
        return UsageError(f"the last {steps} steps of {self._name} earned no tokens, so they cannot merge: {cause}")

    def _meet(self, work: Callable[[Driver], None], thorough: bool = False) -> None:
        """Lend the model to the protocol. The votes make the count exact, and tell of a changed model."""

        def attend(rounds: list[list[Vote]]) -> tuple[Outlook, Outlook]:
            for votes in rounds:
                self._count(votes)
            for change in filter(None, (vote.change for vote in rounds[-1])):
                raise ModelMismatchError(change)
            if self._earns_nothing():
                raise self._no_tokens()
            work(self._driver)
            return self._driver.outlook(0, 0), self._driver.outlook(self._votes.lag, 0)

        self._ranks.preemption.watch()
        with self._ranks.preemption.uninterrupted():
            vote = self._vote("meeting", self.unread_tokens(), change=self._changes.check(thorough))
            try:
                self._show(self._votes.meet(vote, attend))
            except (
                ModelMismatchError
            ) as error:  # nothing of a changed model may be sent, even if the script catches this
                self.mismatch = error
                self.close()
                raise
        self._changes.set_interval(self.outlook.sync_every)

    # For the loader.

    @property
    def over(self) -> bool:
        return self.stop_reason is not None or not self.open

    def open_loader(self, plan: DataPlan, draw_size: int) -> None:
        self._meet(lambda driver: driver.open_loader(plan, draw_size))

    def draw(self, wanted: e.DrawWanted) -> Draw:
        return self._ranks.lead(lambda: self._driver.draw(wanted))

    def delivered(self, ticket: int, last: bool) -> None:
        if self._maybe_driver:
            self._maybe_driver.tell(e.Delivered(ticket, self.steps + 1, last))

    def drop_iterator(self) -> None:
        if self._maybe_driver:
            self._maybe_driver.tell(e.IteratorDropped())

    def await_data(self) -> Supply:
        self._meet(lambda driver: driver.attend(e.AwaitData(self.steps)))
        return self._ranks.lead(lambda: self._driver.supply())

    # Leaving.

    def leave(self, timeout_s: float, interrupted: bool) -> None:
        ranks = self._ranks

        def work(driver: Driver) -> None:
            counters = driver.counters
            if 0 < counters.empty_steps == self.steps - self._first_step and not self.scaled:
                raise self._no_tokens()
            driver.leave(timeout_s)

        with ranks.preemption.uninterrupted():
            try:
                votes, everyone = self._votes.gather_to_leave(self._vote("leaving", self.unread_tokens()), interrupted)
                if not everyone and not self._go_on_alone():
                    return
                if self._maybe_driver:
                    self._count([replace(vote, occasion="leaving") for vote in votes])
                self._meet(work, thorough=True)
                ranks.close(together=everyone)
            finally:
                self.close()

    def _go_on_alone(self) -> bool:
        """After SIGTERM, the leader can leave without the other ranks if it holds the whole model."""
        self._ranks.disband()
        self._votes = Votes(self._ranks, self._name)
        if not self._ranks.leads:
            return False
        if self.replica.shard_map.sharded:
            log.warning("not every rank of %s came to leave, so its sharded work cannot be sent or saved", self._name)
            return False
        self._rank.take_over()
        self._driver.go_on_alone()
        return True

    def close(self) -> None:
        if self.open:
            self.open = False
            self._ranks.close()
            self.cleanup.close()
