"""Keeping a trainer's own scheduler at the whole run's step, and not at this learner's."""

import copy
import inspect
import warnings
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

_SCHEDULED = ("lr", "momentum", "betas")


def can_pace(scheduler: Any) -> bool:
    """One whose `step` needs an argument follows a metric, or is told its place."""
    if not all(hasattr(scheduler, name) for name in ("optimizer", "step", "state_dict", "load_state_dict")):
        return False
    return all(one.default is not one.empty for one in inspect.signature(scheduler.step).parameters.values())


class _Place(NamedTuple):
    step: int
    state: dict[str, Any]
    groups: list[dict[str, Any]]


class Paced:
    """Many schedulers work each rate out from the last. So they are stepped forward from a place that we noted."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._origin = self._last = self._note(self.place)

    @property
    def place(self) -> int:
        """By its own count."""
        scheduler = self.scheduler
        first = (getattr(scheduler, "_schedulers", None) or [scheduler])[0]  # ChainedScheduler has no count of its own
        step = getattr(scheduler, "last_epoch", getattr(first, "last_epoch", getattr(first, "last_batch_iteration", 0)))
        return max(0, int(step))

    def _note(self, step: int) -> _Place:
        if isinstance(self.scheduler, LambdaLR):
            return _Place(step, {}, [])
        groups = [
            {
                key: float(value) if isinstance(value, Tensor) else value
                for key, value in group.items()
                if key in _SCHEDULED
            }
            for group in self.scheduler.optimizer.param_groups
        ]
        return _Place(step, copy.deepcopy(self.scheduler.state_dict()), groups)

    def move_to(self, target: int) -> None:
        """Whatever steps the trainer has taken since the last call are undone."""
        scheduler = self.scheduler
        if isinstance(scheduler, LambdaLR):
            step = scheduler.last_epoch = target - 1
        else:
            step = self._return_to(self._last if target >= self._last.step else self._origin)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # before the optimizer's first, for a late learner
            for _ in range(target - step):
                scheduler.step()
        self._last = self._note(max(target, step))

    def _return_to(self, place: _Place) -> int:
        self.scheduler.load_state_dict(copy.deepcopy(place.state))
        for group, noted in zip(self.scheduler.optimizer.param_groups, place.groups, strict=False):
            for key, value in noted.items():
                group[key] = group[key].fill_(value) if isinstance(group[key], Tensor) else value
        return place.step
