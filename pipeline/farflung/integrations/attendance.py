"""What the trainers' callbacks share: one stay in a run, from the trainer's start to its last step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from farflung.integrations.counting import TokenCounter, count_tokens
from farflung.learner.joining import join
from farflung.learner.run import Run
from farflung.learner.schedule import ProgressLR


class Attendance:
    """
    Args:
        schedule: Scales the learning rate by `schedule(run.progress)`, in place of the trainer's own scheduler.
        count_tokens: The tokens in one batch. By default those that are not padding, or else the examples.
        **join_options: Passed to `farflung.join`.
    """

    def __init__(
        self,
        *,
        schedule: Callable[[float], float] | None = None,
        count_tokens: TokenCounter = count_tokens,
        **join_options: Any,
    ) -> None:
        self.run: Run | None = None
        """Set once training has begun."""
        self._schedule, self._count_tokens, self._options = schedule, count_tokens, join_options
        self._tokens: int | Tensor = 0
        self._present = False

    def _join(self, model: nn.Module, optimizers: Sequence[Any], schedulers: Mapping[str, Any], resuming: bool) -> Run:
        """A trainer that resumes its own checkpoint keeps that optimizer and schedule. The weights are the run's."""
        if self.run:
            self.run.abandon()
        for optimizer in optimizers if self._schedule else ():
            assert self._schedule is not None
            ProgressLR(optimizer, self._schedule)
        state = {**schedulers, **(self._options.get("state") or {})}
        self.run = join(model, optimizers, **{"restore": not resuming, **self._options, "state": state})
        self._tokens, self._present = 0, True
        return self.run

    def _count(self, batch: Any) -> None:
        self._tokens = self._tokens + self._count_tokens(batch)

    def _step(self, loss: Any, last: bool) -> bool:
        """Whether training is over. Leaving at once puts the run's final weights in the trainer's last checkpoint."""
        if self.run and self._present:
            tokens, self._tokens = self._tokens, 0
            self.run.step(tokens=tokens, loss=loss)
            if last or self.run.finished:
                self._leave()
        return not self._present

    def _leave(self) -> None:
        self._present = False
        if self.run:
            self.run.leave()
