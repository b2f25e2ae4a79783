"""A learning rate that follows the whole run, not this learner's own steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from farflung.learner.model.optimizers import unwrap_optimizer


@dataclass
class Link:
    """Where an optimizer's schedule and its run find each other, whichever comes first."""

    schedule: "ProgressLR | None" = None
    progress: Callable[[], float] | None = None
    stepped: Tensor | None = None
    """Whether a GradScaler let the last step happen, if one was asked."""


def link(optimizer: Optimizer) -> Link:
    found: Link = vars(unwrap_optimizer(optimizer)).setdefault("_farflung", Link())
    return found


class ProgressLR(LRScheduler):
    """Scales the learning rate by `fn(run.progress)`.

    Build it before or after `join`. `run.step` keeps it current, so calling `step` is optional.
    """

    def __init__(self, optimizer: Optimizer, fn: Callable[[float], float]) -> None:
        self._fn, self._link = fn, link(optimizer)
        super().__init__(optimizer)
        self._link.schedule = self

    def get_lr(self) -> list[float | Tensor]:
        factor = self._fn(self._link.progress() if self._link.progress else 0.0)
        return [base * factor for base in self.base_lrs]

    def step(self, epoch: int | None = None) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """Empty, as the run's progress is all the state there is."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step()
