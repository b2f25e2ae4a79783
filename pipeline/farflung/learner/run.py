"""`farflung.Run`: a learner as its training script sees it."""

import atexit
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, SupportsFloat, SupportsInt

from farflung.core.errors import FarflungError, UsageError
from farflung.learner.body import Body
from farflung.learner.devices import Readings, token_count
from farflung.learner.engine import Engine
from farflung.learner.preemption import Preemption
from farflung.learner.schedule import link


class Run:
    """Returned by `join`. In a learner of several ranks, every attribute is the same on all of them."""

    def __init__(self, body: Body, engine: Engine | None, facts: Mapping[str, Any], leave_timeout_s: float) -> None:
        self.name: str = facts["name"]
        self.resumed: bool = facts["resumed"]
        """Whether this learner's saved state was found and restored."""
        self.data_seed: int = facts["data_seed"]
        """Differs between learners, and is stable across restarts that restore the state."""
        self._steps: int = facts["steps"]
        self._body, self._engine, self._leave_timeout_s = body, engine, leave_timeout_s
        self._alone = engine if body.crew.size == 1 else None
        self._token_readings, self._loss_readings = Readings(), Readings()
        self._preemption = Preemption()
        self._agreed_preemption = False
        self._sums: Callable[[], list[int]] | None = None
        self._open, self._pid = True, os.getpid()
        if engine:
            engine.preempted = lambda: self._agreed_preemption or self._preemption.noticed
            engine.stop_reason = engine.reason_to_stop()
        self._stop_reason, self._tokens, self._total_tokens = body.lead(self._facts)
        self._links = [link(optimizer) for optimizer in body.optimizers.all]
        for found in self._links:
            found.progress = self._scheduled_progress
        self._progress = 0.0
        self._reschedule()
        atexit.register(self._at_exit)

    @property
    def steps(self) -> int:
        """This learner's optimizer steps, those before a restored save included."""
        return self._steps

    @property
    def tokens(self) -> int:
        """An estimate of the tokens that all learners have trained. It falls only on a rollback."""
        return int(self._facts()[1] if self._alone else self._tokens)

    @property
    def total_tokens(self) -> int | None:
        return self._facts()[2] if self._alone else self._total_tokens

    @property
    def progress(self) -> float:
        """`tokens` as a share of `total_tokens`, from 0 to 1."""
        if (total := self.total_tokens) is None:
            raise UsageError("the run has no end, so no progress; give it one with `farflung set total_tokens=N`")
        return min(1.0, self.tokens / total)

    @property
    def stop_reason(self) -> str | None:
        """None, "budget", "stopped" or "preempted"."""
        reason: str | None = self._stop_reason
        return reason or ("preempted" if self._alone and self._preemption.noticed else None)

    @property
    def finished(self) -> bool:
        return self.stop_reason is not None

    def step(self, tokens: SupportsInt, loss: SupportsFloat | None = None) -> None:
        """Call after each optimizer step, with what this rank has trained on since the last call."""
        if not self._open:
            raise UsageError(f"{self.name} has left the run; join again to train on")
        if type(tokens) is not int or not 0 <= tokens < 1 << 48 or self._token_readings.pending:
            tokens = sum(map(token_count, self._token_readings.take(-1 if tokens is None else tokens)))
        if loss is not None and self._engine:
            self._take_loss(self._engine, loss)
        self._steps += 1
        if engine := self._alone:
            now, accounts = engine.exchange.runtime.now, engine.accounts
            began_at = now()
            accounts.step(tokens, began_at)
            if engine.wants() or self._preemption.noticed:
                accounts.tokens += self._unread_tokens()
                self._attend()
            self._reschedule()
            accounts.held(now() - began_at - engine.take_blocked_s())
        else:
            self._step_together(tokens)

    def _take_loss(self, engine: Engine, loss: SupportsFloat) -> None:
        try:
            for reading in self._loss_readings.take(loss):
                engine.accounts.loss = float(reading)
        except (TypeError, ValueError):
            raise UsageError(f"loss= must be one number, not {loss!r}") from None

    def _unread_tokens(self) -> int:
        return sum(map(token_count, self._token_readings.take(None, wait=True)))

    def _attend(self) -> None:
        self._preemption.watch()
        self._lead(lambda engine: engine.attend())

    def _lead(self, work: Callable[[Engine], None]) -> None:
        def lead() -> tuple[str | None, int, int | None]:
            assert self._engine is not None
            work(self._engine)
            return self._facts()

        self._stop_reason, self._tokens, self._total_tokens = self._body.lead(lead)

    def _facts(self) -> tuple[str | None, int, int | None]:
        engine = self._engine
        assert engine is not None
        exchange = engine.exchange
        return (
            engine.stop_reason,
            exchange.estimate.value(engine.accounts.tokens),
            exchange.control.settings.total_tokens,
        )

    def _step_together(self, tokens: int) -> None:
        """The ranks act on a sum that they started a step ago, so that none waits for it."""
        engine, crew = self._engine, self._body.crew
        began_at = engine.exchange.runtime.now() if engine else 0.0
        counted, attend = self._read_sums()
        if attend:  # the ranks meet now anyway, so the count can be exact
            counted += crew.start_sum([tokens + self._unread_tokens(), 0, 0, 0, 0])()[0]
        if engine:
            engine.accounts.step(counted, began_at)
        if attend:
            self._attend()
        wanted, estimate = (engine.wants(1), self._facts()[1]) if engine else (False, 0)
        self._sums = crew.start_sum([0 if attend else tokens, wanted, self._preemption.noticed, 0, estimate])
        self._reschedule()
        if engine:
            engine.accounts.held(engine.exchange.runtime.now() - began_at - engine.take_blocked_s())

    def _read_sums(self) -> tuple[int, bool]:
        if self._sums is None:
            return 0, True
        sums, self._sums = self._sums, None
        tokens, wanted, preempted, failed, self._tokens = sums()
        if failed:
            raise FarflungError(f"another rank of {self.name} has failed, so this one stops too")
        self._agreed_preemption = preempted > 0
        return tokens, bool(wanted or preempted)

    def _scheduled_progress(self) -> float:
        """If the budget is lifted in mid-run, the schedule stays where it was."""
        if self.total_tokens is not None or not any(found.schedule for found in self._links):
            self._progress = self.progress
        return self._progress

    def _reschedule(self) -> None:
        for found in self._links:
            if found.schedule:
                found.schedule.step()

    def leave(self) -> None:
        """Send the unsent work, wait for it to merge, and leave the newest published weights in the model.

        The end of a `with` block calls this. Calling it again does nothing.
        """
        if not self._open:
            return
        try:
            tokens = self._read_sums()[0] + self._unread_tokens()
            if self._engine:
                self._engine.accounts.tokens += tokens
            self._lead(lambda engine: engine.leave(self._leave_timeout_s))
            self._body.crew.close()
        finally:
            self._close()

    def abandon(self) -> None:
        """Leave at once, sending nothing more. An exception in a `with` block calls this."""
        if self._open and self._body.crew.size > 1:
            with suppress(RuntimeError):  # the other ranks may be gone
                self._body.crew.start_sum([0, 0, 0, 1, 0])
        self._close()

    def _close(self) -> None:
        if self._open:
            self._open = False
            atexit.unregister(self._at_exit)
            if self._engine:
                self._engine.close()
            self._preemption.close()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            # Without a `with` block. The other ranks' process group may be gone by now.
            self._close() if hasattr(sys, "last_value") or not self._alone else self.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or (
            isinstance(error, SystemExit) and (not error.code or self._preemption.noticed) and self._alone
        ):
            self.leave()
        else:
            self.abandon()
