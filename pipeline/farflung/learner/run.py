"""`farflung.Run`: a learner as its training script sees it."""

import atexit
import logging
import os
import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self, SupportsFloat, SupportsInt

from farflung.learner.loader import Loader
from farflung.learner.metric_logger import MetricLogger
from farflung.learner.model.devices import Readings, token_count
from farflung.learner.participant import Participant
from farflung.learner.scaling import credited, watched_scalers
from farflung.learner.schedule import link
from farflung.learner.signals.workers import shielded_workers
from farflung.schema.errors import UnmergedWorkError, UsageError

log = logging.getLogger(__name__)


class Run:
    """Returned by `join`. In a learner of several ranks, every attribute is the same on all of them."""

    _incarnation: int

    def __init__(
        self,
        participant: Participant,
        metrics: MetricLogger,
        name: str,
        resumed: bool,
        data_seed: int,
        run_seed: int,
        leave_timeout_s: float,
    ) -> None:
        self.name = name
        self.resumed = resumed
        """Whether this learner's saved state was found and restored."""
        self.data_seed = data_seed
        """Differs between learners, and is stable across restarts that restore the state."""
        self._participant, self._metrics = participant, metrics
        self._run_seed, self._leave_timeout_s = run_seed, leave_timeout_s
        self._ranks, self._pid = participant.replica.ranks, os.getpid()
        self._token_readings, self._loss_readings = Readings(), Readings()
        self._links = [link(optimizer) for optimizer in participant.replica.optimizers.all]
        self._first_step = participant.steps
        self._scheduled_progress: float | None = None
        participant.unread_tokens, participant.on_outlook = self._unread_tokens, self._reschedule
        for found in self._links:
            found.progress = self._progress_for_schedules
        self._reschedule()

    def _hook_into_process(self) -> None:
        """All of this is undone on leaving."""
        cleanup = self._participant.cleanup
        self._ranks.preemption.listen()
        cleanup.enter_context(shielded_workers())
        cleanup.enter_context(watched_scalers())
        atexit.register(self._at_exit)
        cleanup.callback(atexit.unregister, self._at_exit)

    @property
    def steps(self) -> int:
        """This learner's optimizer steps, those before a restored save included."""
        return self._participant.steps

    @property
    def tokens(self) -> int:
        """An estimate of the tokens of all learners that have merged, or are about to."""
        return self._participant.outlook.tokens

    @property
    def total_tokens(self) -> int | None:
        return self._participant.outlook.total_tokens

    @property
    def progress(self) -> float:
        """From 0 to 1: the share of `total_tokens` or of the loader's epochs that is done, whichever is larger."""
        progress = self._participant.outlook.progress
        if progress is None:
            raise UsageError(
                "the run has no end, so no progress; give it one with `farflung set total_tokens=N`, "
                "or with run.loader(dataset, epochs=N)"
            )
        return progress

    @property
    def epoch(self) -> float:
        """An estimate of the passes that all learners together have made over the data set of `loader`."""
        return self._participant.outlook.epoch

    @property
    def data_ranks(self) -> int:
        """How many of this learner's ranks work on batches of their own."""
        return self._participant.replica.shard_map.data_ranks

    @property
    def stop_reason(self) -> str | None:
        """None, "budget", "data", "stopped" or "preempted"."""
        return self._participant.stop_reason

    @property
    def finished(self) -> bool:
        return self.stop_reason is not None

    def loader(
        self,
        dataset: Any,
        epochs: float | None = None,
        shuffle: bool = True,
        *,
        steps: int | None = None,
        seed: int | None = None,
        **keywords: Any,
    ) -> Loader:
        """A DataLoader of this learner's share of a data set that all learners have. Iterate it on every rank.

        Args:
            dataset: It has a length, or is an IterableDataset with `num_shards` and `shard(num_shards, index)`.
            epochs: How often the whole run trains on each example. By default it goes on for ever.
            shuffle: Whether each epoch has an order of its own.
            steps: End the run after this many steps of all learners together, if the epochs have not ended it.
            seed: Of the shuffle. By default that of `generator`, and else every run has its own.
            **keywords: A DataLoader's other keywords. `batch_size` is for one rank, and a `batch_sampler`'s batches
                are for all ranks together.
        """
        if not self._participant.open:
            raise UsageError(f"{self.name} has left the run; call run.loader inside the `with` block")
        if seed is None:
            generator = keywords.get("generator")
            seed = generator.initial_seed() % (1 << 61) if generator else self._run_seed
        return Loader(self._participant, dataset, epochs, steps, shuffle, seed, **keywords)

    def step(self, tokens: SupportsInt, loss: SupportsFloat | None = None) -> None:
        """Call after each optimizer step, with what this rank has trained on since the last call."""
        participant = self._participant
        if not participant.open:
            raise participant.mismatch or UsageError(f"{self.name} has left the run; join again to train on")
        if self._links and self._links[0].stepped is not None:
            tokens, participant.scaled = credited(tokens, self._links), True
        if type(tokens) is not int or not 0 <= tokens < 1 << 48 or self._token_readings.pending:
            tokens = sum(map(token_count, self._token_readings.take(-1 if tokens is None else tokens)))
        participant.step(tokens, None if loss is None else self._read_loss(loss))

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Add numbers, or tensors of one element, to the run's curves. With several ranks, the first one's count."""
        if not self._participant.open:
            raise UsageError(f"{self.name} has left the run; to log the final model, use farflung.load(model).log")
        self._metrics.log(values, self.tokens)

    def _read_loss(self, loss: SupportsFloat) -> float | None:
        """The newest that has come back from its device."""
        try:
            readings = [float(reading) for reading in self._loss_readings.take(loss)]
        except (TypeError, ValueError):
            raise UsageError(f"loss= must be one number, not {loss!r}") from None
        return readings[-1] if readings else None

    def _unread_tokens(self) -> int:
        return sum(map(token_count, self._token_readings.take(None, wait=True)))

    def _progress_for_schedules(self) -> float:
        """If the budget is lifted, the schedule stays where it was. Until the first step, a loader may yet come."""
        never_had_end = self._scheduled_progress is None and self.steps > self._first_step
        if self._participant.outlook.progress is not None or never_had_end:
            self._scheduled_progress = self.progress
        return self._scheduled_progress or 0.0

    def _reschedule(self) -> None:
        for found in self._links:
            if found.schedule:
                found.schedule.step()

    def leave(self) -> None:
        """Send the unsent work, wait for it to merge, and leave the newest published weights in the model.

        The end of a `with` block calls this. Calling it again does nothing.
        """
        self._leave(interrupted=False)

    def _leave(self, interrupted: bool) -> None:
        if self._participant.open:
            self._participant.leave(self._leave_timeout_s, interrupted)

    def abandon(self) -> None:
        """Leave at once, sending nothing more. An exception in a `with` block calls this, unless SIGTERM came first."""
        self._participant.close()

    def _at_exit(self) -> None:
        """For a script without a `with` block."""
        if os.getpid() != self._pid:
            return
        try:
            if self._ranks.preemption.noticed:
                self._leave(interrupted=True)
            elif self._ranks.size == 1 and not hasattr(sys, "last_value"):
                self.leave()
            else:  # it has failed, or the other ranks' process group may be gone by now
                self._fail(getattr(sys, "last_value", None))
        except (UnmergedWorkError, UsageError) as error:  # an exception here would leave the exit status at 0
            log.error("%s", error)
            sys.stdout.flush()
            os._exit(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code and self._ranks.size == 1):
            self.leave()
        elif self._ranks.preemption.noticed:  # the signal is the likely cause, as when it has killed the data loader
            self._leave(interrupted=True)
        else:
            self._fail(error)

    def _fail(self, error: BaseException | None) -> None:
        try:
            if error and not (isinstance(error, SystemExit) and not error.code):
                self._metrics.record_error(error, self._ranks.rank)
        finally:
            self.abandon()
