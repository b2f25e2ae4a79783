"""Keeping a trainer's own scheduler at the whole run's step, and not at this learner's."""

import copy
import warnings
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau


def can_pace(scheduler: Any) -> bool:
    """A scheduler that follows a metric has no place to be put at."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


class Paced:
    """Many schedulers work each rate out from the last. So they are stepped forward from a state that we noted."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler
        self._origin = self._last = self._note()

    def _note(self) -> tuple[int, dict[str, Any], list[float]]:
        scheduler = self._scheduler
        state = {} if isinstance(scheduler, LambdaLR) else copy.deepcopy(scheduler.state_dict())
        return scheduler.last_epoch, state, [float(group["lr"]) for group in scheduler.optimizer.param_groups]

    def move_to(self, target: int) -> None:
        """Whatever steps the trainer has taken since the last call are undone."""
        scheduler = self._scheduler
        if isinstance(scheduler, LambdaLR):
            at = scheduler.last_epoch = target - 1
        else:
            at, state, rates = self._last if target >= self._last[0] else self._origin
            scheduler.load_state_dict(copy.deepcopy(state))
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # before the optimizer's first, for a late learner
            for _ in range(target - at):
                scheduler.step()
        self._last = self._note()
