"""What the trainers' callbacks share: one stay in a run, from the trainer's start to its last step."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from farflung.integrations.counting import TokenCounter, count_tokens
from farflung.integrations.pacing import Paced
from farflung.integrations.sharing import SharedData
from farflung.learner.joining import join
from farflung.learner.run import Run
from farflung.learner.schedule import ProgressLR
from farflung.learner.signals.workers import shield_workers

log = logging.getLogger(__name__)


class TrainerCallbackBase:
    """
    Args:
        schedule: Scales the learning rate by `schedule(run.progress)`, in place of the trainer's own scheduler.
        count_tokens: The tokens in one batch. By default those that are not padding, or else the examples.
        share_data: False leaves the trainer its own data, epochs and steps, which then are this learner's alone.
        **join_options: Passed to `farflung.join`.
    """

    def __init__(
        self,
        *,
        schedule: Callable[[float], float] | None = None,
        count_tokens: TokenCounter = count_tokens,
        share_data: bool = True,
        **join_options: Any,
    ) -> None:
        self.run: Run | None = None
        """Set once training has begun."""
        self._schedule, self._count_tokens, self._options = schedule, count_tokens, join_options
        self._tokens: int | Tensor = 0
        self._present, self._share_data = False, share_data
        self._data: SharedData | None = None
        self._paced: list[tuple[Paced, Callable[[Run], float]]] = []
        shield_workers()  # a trainer may start its loader's workers before it calls us

    def _join(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        schedulers: Mapping[str, Any],
        resuming: bool,
        also_sync: Sequence[str] = (),
    ) -> Run:
        """A trainer that resumes its own checkpoint keeps that optimizer and schedule. The weights are the run's."""
        if self.run:
            self.run.abandon()
        for optimizer in optimizers if self._schedule else ():
            assert self._schedule is not None
            ProgressLR(optimizer, self._schedule)
        state = {**schedulers, **(self._options.get("state") or {})}
        defaults = {"restore": not resuming, "also_sync": None if self._options.get("ignore") else also_sync}
        self.run = join(model, optimizers, **{**defaults, **self._options, "state": state})
        self._tokens, self._present, self._data, self._paced = 0, True, None, []
        return self.run

    def _shares(self, data: SharedData) -> bool:
        """A run of the first format may have processes that know nothing of shared data."""
        assert self.run is not None
        self._data = data if self._share_data and self.run._format > 1 and data.usable() else None
        return self._data is not None

    def _data_done(self, run: Run) -> float:
        """The share of the trainer's epochs or steps that all learners together have done."""
        return run.epoch / self._data.epochs if self._data and self._data.epochs else 0.0

    def _pace(self) -> None:
        for paced, place in self._paced if self.run and not self._schedule else ():
            assert self.run is not None
            paced.move_to(int(place(self.run) + 1e-6))

    def _count(self, batch: Any) -> None:
        self._tokens = self._tokens + self._count_tokens(batch)

    def _step(self, loss: Any, last: bool) -> bool:
        """Whether training is over. Leaving at once puts the run's final weights in the trainer's last checkpoint."""
        if self.run and self._present:
            tokens, self._tokens = self._tokens, 0
            self.run.step(tokens=tokens, loss=loss)
            self._pace()
            if last and self._data:
                self.run._feed.note_if_used_up()
                if not self.run.finished:
                    log.warning("the trainer stops while the run has data left, which another learner must train")
            if last or self.run.finished:
                self._leave()
        return not self._present

    def _leave(self) -> None:
        self._present = False
        if self.run:
            self.run.leave()
