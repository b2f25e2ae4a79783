"""How much each contribution counts, and which ones are too large to count at all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_high

from farflung.core.settings import Settings

TOO_LARGE = 10.0
"""How many times the usual size a contribution may be."""
CLIP_TO = 3.0
RECENT_ROUNDS = 8
PEERS_TO_REJECT = 3

Size = tuple[float, int]
"""A norm, and the steps that produced it."""


def merit(settings: Settings, steps: int, tokens: int) -> float:
    if settings.weighting == "equal":
        return 1.0
    return float(tokens) if settings.weighting == "tokens" else tokens * (tokens / steps)


def shares(merits: Sequence[float], weights: Sequence[float]) -> list[float]:
    heaviest = max(weights)  # dividing first keeps any finite admin weight from overflowing
    products = [merit * (weight / heaviest) for merit, weight in zip(merits, weights, strict=True)]
    total = math.fsum(products)
    return [product / total for product in products]


@dataclass(frozen=True)
class Screening:
    rejected: dict[str, str] = field(default_factory=dict)
    clipped: dict[str, float] = field(default_factory=dict)
    recent: tuple[Size, ...] = ()


def screen(sizes: Mapping[str, Size], recent: Sequence[Size]) -> Screening:
    """Reject what dwarfs both its peers and the recent rounds. With too few peers to outvote it, clip it instead."""
    moving = {name: size for name, size in sizes.items() if size[0] > 0}
    if not moving:
        return Screening(recent=tuple(recent))
    outvoted = len(moving) >= PEERS_TO_REJECT
    references = [*recent, _typical(list(moving.values()))] if outvoted else recent
    rejected, clipped = {}, {}
    for name, (norm, steps) in moving.items():
        # More steps may go proportionally further. Fewer steps earn no stricter limit: a short stretch is less
        # diluted by noise, and carries the same error feedback.
        usual = max((other * max(1.0, steps / max(1, its_steps)) for other, its_steps in references), default=math.inf)
        if norm > TOO_LARGE * usual and outvoted:
            rejected[name] = f"too large: {norm / usual:.3g} times the size of its peers' and the recent ones"
        elif norm > TOO_LARGE * usual:
            clipped[name] = CLIP_TO * usual / norm
    # A clipped size sets the standard only when there is no other, so one bad learner cannot ratchet it up.
    kept = [size for name, size in moving.items() if name not in rejected and name not in clipped]
    kept = kept or [(moving[name][0] * factor, moving[name][1]) for name, factor in clipped.items()]
    return Screening(rejected, clipped, (*recent, _typical(kept))[-RECENT_ROUNDS:])


def _typical(sizes: Sequence[Size]) -> Size:
    _, norm, steps = median_high((norm / steps, norm, steps) for norm, steps in sizes)
    return norm, steps
