"""The outer learning rate and momentum of one round, where the settings leave them to us.

docs/tuning.md holds the measurements behind these numbers.
"""

import math
from collections.abc import Sequence

from farflung.core.settings import Settings

LEARNING_RATE = 0.6
MOMENTUM = 0.75
WARM_UP_STEPS = 288
FEWEST_WARM_UP_ROUNDS = 4


def outer_lr(settings: Settings, shares: Sequence[float]) -> float:
    """The mean of n independent changes is √n times shorter than they are. RDA makes up for that by itself."""
    if settings.outer_lr != "auto":
        return settings.outer_lr
    if settings.merge == "rda":
        return LEARNING_RATE
    return min(1.0, LEARNING_RATE / math.sqrt(math.fsum(share * share for share in shares)))


def outer_momentum(settings: Settings, base: int) -> float:
    """The first changes are far larger than later ones, and momentum would carry them on long past their use."""
    if settings.outer_momentum != "auto":
        return settings.outer_momentum
    short = min(base, settings.warm_up_rounds)
    steps = sum(map(settings.interval, range(short))) + (base - short) * settings.sync_every
    return MOMENTUM * min(1.0, base / FEWEST_WARM_UP_ROUNDS, steps / WARM_UP_STEPS)
