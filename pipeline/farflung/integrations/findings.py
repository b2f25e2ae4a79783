"""Saying what a learner has made of a script that did not tell it."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from farflung.learner.model.optimizers import unwrap_optimizer
from farflung.learner.model.tensors import stages, unwrap

log = logging.getLogger(__name__)


def say_findings(
    model: nn.Module | Sequence[nn.Module], optimizers: Sequence[Any], tokens: str, data: str, schedule: str
) -> None:
    parts = stages(model)
    trainable = sum(getattr(p, "ds_numel", p.numel()) for part in parts for p in part.parameters() if p.requires_grad)
    kinds = Counter(type(unwrap_optimizer(optimizer)).__name__ for optimizer in optimizers)
    log.info("model: %s, with %s trainable parameters", type(unwrap(parts[0])).__name__, f"{trainable:,}")
    log.info("optimizers: %s", ", ".join(kind if count == 1 else f"{count} × {kind}" for kind, count in kinds.items()))
    log.info("tokens: %s", tokens)
    log.info("data: %s", data)
    log.info("schedule: %s", schedule)
