"""When a learner saves what a restart needs beyond the weights."""

import math
from dataclasses import dataclass

from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Emit, SaveOptimizer, SaveParts, SaveState, Warn
from farflung.protocol.learner.problems import Problems
from farflung.protocol.learner.replica import ReplicaState
from farflung.schema.records import PayloadRef

MIN_GAP_S = 2.0
SMALL_BYTES = 1 << 20


@dataclass
class _OptimizerSave:
    serial: int
    generation: int
    began_at: float
    refs: tuple[PayloadRef, ...] = ()
    uploading: bool = False


class Saves:
    """The small `state` goes up once an interval. The optimizer goes up rarely, a part for each I/O rank and step.

    Its parts are therefore of different steps, which moving averages tolerate, and no copy of the whole is held.
    """

    def __init__(self, replica: ReplicaState, problems: Problems, emit: Emit, parameters: int) -> None:
        self._replica, self._problems, self._emit = replica, problems, emit
        self._allowance = max(SMALL_BYTES, parameters // 16)
        """A larger state is saved less often, so that it stays a small share of the traffic."""
        self._serial = self._states_uploading = 0
        self._saved_at = -math.inf
        self._optimizer: _OptimizerSave | None = None
        self._optimizer_gap, self._optimizer_s = 2, 0.0
        self._last_within_s: float | None = None
        """Set while the last save of the optimizer waits for an upload to end."""
        self._warned = False
        self.start()

    def start(self) -> None:
        """From the learner's present step, which may be a restored one."""
        self._first_step = self._saved_step = self._replica.steps
        self._state_step: float = self._in_intervals(1)
        self._optimizer_step = self._in_intervals(1)

    def abandon_uploads(self) -> None:
        self._states_uploading, self._optimizer = 0, None

    @property
    def busy(self) -> bool:
        return bool(self._states_uploading or self._optimizer or self._last_within_s is not None)

    @property
    def due_step(self) -> float:
        if self._optimizer:
            return math.inf if self._optimizer.uploading else 0
        return math.inf if self._states_uploading or not self._replica.control.settings.save_every else self._state_step

    def _in_intervals(self, count: int) -> int:
        settings = self._replica.control.settings
        return self._saved_step + settings.sync_every * max(1, min(count, settings.save_every))

    def _worth_saving(self) -> bool:
        return self._replica.control.settings.save_every > 0 and self._replica.steps > self._first_step

    def advance(self, now: float) -> None:
        """The model is in step with the run."""
        if self._optimizer and self._optimizer.uploading:
            return
        if self._optimizer and self._optimizer.generation != self._replica.generation:
            self._optimizer = None
        if self._last_within_s is not None:
            has_time = self._optimizer_s < self._last_within_s / 2
            self._last_within_s, self._optimizer = None, self._new_optimizer_save(now) if has_time else None
        elif not self._optimizer and self._replica.steps >= self.due_step:
            self._save_regularly(now)
        if self._optimizer:
            precision, self._optimizer.uploading = self._replica.control.settings.save_precision, True
            self._emit(SaveParts(self._optimizer.serial, len(self._optimizer.refs), precision))

    def _save_regularly(self, now: float) -> None:
        if now < self._saved_at + MIN_GAP_S:
            self._state_step = self._replica.steps + self._replica.control.settings.sync_every
            return
        self.save_state("an interval has passed", now)
        if self._replica.steps >= self._optimizer_step:
            self._optimizer = self._new_optimizer_save(now)

    def save_state(self, reason: str, now: float) -> None:
        """At once, whatever else is being saved."""
        replica = self._replica
        self._saved_step, self._saved_at = replica.steps, now
        self._state_step = self._in_intervals(1)
        if self._worth_saving():
            self._serial += 1
            self._states_uploading += 1
            self._emit(SaveState(self._serial, replica.generation, replica.steps, replica.tokens, reason))

    def save_last_optimizer(self, within_s: float, now: float) -> None:
        """It is saved only if the save before took less than half of this time."""
        self._last_within_s = within_s if self._worth_saving() else None
        self.advance(now)

    def _new_optimizer_save(self, now: float) -> _OptimizerSave:
        self._serial += 1
        self._optimizer_step = self._in_intervals(self._optimizer_gap)
        self._optimizer_gap = min(self._optimizer_gap * 4, 1 << 30)  # soon at first, so that early joiners find one
        return _OptimizerSave(self._serial, self._replica.generation, now)

    def take(self, event: e.SaveEvent, now: float) -> None:
        counts, save = self._replica.accounts.counts, self._optimizer
        match event:
            case e.StateSaved(size):
                self._states_uploading -= 1
                self._state_step = self._in_intervals(math.ceil(size / self._allowance))
                counts["bytes_saved"] += size
                self._problems.worked("save")
            case e.PartsSaved(refs, all_parts, all_bytes) if save:
                save.refs += refs
                counts["bytes_saved"] += sum(ref.size for ref in refs)
                if all_parts and all_bytes <= SMALL_BYTES:  # so it goes with every state
                    self._optimizer_step, self._optimizer_gap = 0, 2
                if not all_parts:
                    self._optimizer = None
                elif len(save.refs) == all_parts:
                    self._emit(SaveOptimizer(save.serial, save.generation, save.refs))
                else:
                    save.uploading = False
            case e.OptimizerSaved(size) if save:
                self._optimizer, self._optimizer_s = None, now - save.began_at
                counts["bytes_saved"] += size
            case e.SaveFailed():
                self._failed(event, now)

    def _failed(self, event: e.SaveFailed, now: float) -> None:
        if event.of_optimizer:
            self._optimizer = None
        else:
            self._states_uploading -= 1
        if event.error and event.stored:
            self._problems.failed("save", event.error, now)
        elif event.error:
            self._problems.note("save", str(event.error), now)
            if not self._warned:
                self._emit(Warn(f"{event.error}. Training goes on, but a restart will not find that"))
            self._warned = True
