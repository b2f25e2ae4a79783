"""How much each contribution counts in a merge."""

import math
from collections.abc import Sequence

from farflung.schema.settings import Settings


def merit(settings: Settings, steps: int, tokens: int) -> float:
    if settings.weighting == "equal":
        return 1.0
    return float(tokens) if settings.weighting == "tokens" else tokens * (tokens / steps)


def shares(merits: Sequence[float], weights: Sequence[float]) -> list[float]:
    heaviest = max(weights)  # dividing first keeps any finite admin weight from overflowing
    products = [merit * (weight / heaviest) for merit, weight in zip(merits, weights, strict=True)]
    total = math.fsum(products)
    return [product / total for product in products]
