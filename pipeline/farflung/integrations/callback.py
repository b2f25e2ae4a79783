"""What the trainers' callbacks share: one stay in a run, during which the trainer's step is the whole run's."""

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from farflung.integrations.findings import say_findings
from farflung.integrations.schedulers import Paced, can_pace
from farflung.integrations.shared_data import Length, SharedData
from farflung.integrations.tokens import TokenCounter, count_tokens
from farflung.learner.join import join
from farflung.learner.metric_logger import checked
from farflung.learner.run import Run
from farflung.learner.schedule import ProgressLR
from farflung.learner.signals.workers import shielded_workers
from farflung.schema.errors import UsageError

Period = tuple[int, int]
"""Something happens every so many steps, at those that leave this remainder."""


def landing(shown: int, target: int, periods: Collection[Period]) -> int:
    """The step to show next, on the way to the run's. Callbacks test it with `%`, so it must not jump over their turns.

    For the periods that we cannot know, it favours round numbers.
    """
    steps = range(shown + 1, target + 1)
    rare = [(every, rest) for every, rest in periods if every > len(steps)]
    for step in steps if rare else ():
        if any(step % every == rest for every, rest in rare):
            return step

    def merit(step: int) -> tuple[int, int, int]:
        return sum(step % every == rest for every, rest in periods), math.gcd(step, 1000), step

    return max(steps[-100:], key=merit, default=target)


def refuse(callbacks: Iterable[object], reasons: Mapping[str, str]) -> None:
    """`reasons` goes by the name of a class, so that no library has to be imported for it."""
    for callback in callbacks:
        for kind in type(callback).__mro__:
            if kind.__name__ in reasons:
                raise UsageError(f"{type(callback).__name__} cannot be part of a learner: {reasons[kind.__name__]}")


def pass_logs_on(run: Run | None, values: Mapping[str, Any]) -> None:
    """What a trainer logs, as far as it is numbers. Its loss is on the curves already."""
    numbers: dict[str, float] = {}
    for name, value in values.items():
        with suppress(UsageError):
            numbers[name] = float(dict(checked({name: value}))[name])
    numbers.pop("loss", None)
    if run and numbers:
        with suppress(UsageError):  # it has very many names
            run.log(numbers) if run._participant.open else run._metrics.log_after_leaving(numbers, run.tokens)


class TrainerCallbackBase:
    """
    Args:
        schedule: Scales the learning rate by `schedule(run.progress)`, in place of the trainer's own scheduler.
        count_tokens: The tokens in one batch. By default those that are not padding, or else the examples.
        share_data: False leaves the trainer its own data, epochs and steps, which then are this learner's alone.
        **join_options: Passed to `farflung.join`.
    """

    _length: Length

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
        self._steps_before = 0
        """Those of the trainer's own checkpoint."""
        self._paced: list[tuple[Paced, Callable[[], float]]] = []
        self._undo = ExitStack()
        """All that has been changed in the trainer, or in PyTorch."""
        self._undo.enter_context(shielded_workers())  # a trainer may start its loader's workers before it calls us
        weakref.finalize(self, self._undo.close)

    def __getstate__(self) -> dict[str, Any]:
        """A strategy that spawns its ranks copies the callbacks, before training begins."""
        return vars(self) | {"_undo": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _undo=ExitStack())

    def _join(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        steps_before: int,
        also_sync: Sequence[str] = (),
        tokenizer: object = None,
    ) -> Run:
        """A trainer that resumes its own checkpoint keeps that optimizer. The weights are the run's."""
        if self.run:
            self.run.abandon()
        for optimizer in optimizers if self._schedule else ():
            assert self._schedule is not None
            ProgressLR(optimizer, self._schedule)
        unpaced = {n: one for n, one in enumerate(schedulers) if hasattr(one, "state_dict") and not can_pace(one)}
        state = {f"trainer's scheduler {n}": one for n, one in unpaced.items()} | (self._options.get("state") or {})
        defaults: dict[str, Any] = {
            "restore": not steps_before,
            "also_sync": None if self._options.get("ignore") else also_sync,
        }
        defaults["tokenizer"] = tokenizer if hasattr(tokenizer, "save_pretrained") else None
        try:
            self.run = join(model, optimizers, **{**defaults, **self._options, "state": state})
        except BaseException:
            self._undo.close()
            raise
        self._joined = model, optimizers
        self._tokens, self._present, self._data, self._paced, self._steps_before = 0, True, None, [], steps_before
        return self.run

    def _say_findings(self) -> None:
        tokens = (
            "those of each batch that are not padding" if self._count_tokens is count_tokens else "by count_tokens="
        )
        steps = "steps" if self._length.steps == math.inf else f"{self._length.steps:,.0f} steps"
        schedule = f"the trainer's {steps} are the whole run's, and its schedule follows the run"
        if self._data is None:
            schedule = f"each learner takes the trainer's {steps} itself"
        say_findings(*self._joined, tokens, self._data.how if self._data else "the trainer's own", schedule)

    def _steps_done(self) -> float:
        assert self.run is not None
        done = self._data.steps_done() if self._data else self._steps_before + self.run.steps
        return round(done, 6)

    def _pace(self) -> None:
        for paced, place in self._paced if not self._schedule else ():
            paced.move_to(int(place()))

    def _count(self, batch: Any) -> None:
        self._tokens = self._tokens + self._count_tokens(batch)

    def _step(self, loss: Any) -> None:
        assert self.run is not None
        tokens, self._tokens = self._tokens, 0
        self.run.step(tokens=tokens, loss=loss)

    def _goes_on(self) -> bool:
        """Between two steps. Leaving at once puts the run's final weights in the trainer's last checkpoint."""
        assert self.run is not None
        has_more = self._data.await_step() if self._data else self._steps_done() < self._length.steps
        if has_more and not self.run.finished:
            self._pace()
        else:
            self._leave()
        return self._present

    def _next_shown(self, shown: int, periods: Collection[Period]) -> int:
        """The trainer's own count, after a step. Only the run's end may take it to `max_steps`."""
        assert self.run is not None
        done = int(self._steps_done())
        if self._present:
            return int(min(self._length.steps - 1, landing(shown, done, [one for one in periods if one[0] > 1])))
        return (
            int(self._length.steps)
            if self.run.stop_reason == "data" and self._length.steps < math.inf
            else max(done, shown + 1)
        )

    def _leave(self) -> None:
        self._present = False
        if self.run:
            self.run.leave()
