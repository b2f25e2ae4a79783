"""Bounds on what one contribution can do to the model.

A contribution acts in three ways: by the size of its pseudo-gradient, by the tokens that it claims, and by its buffers.
Each is compared with what is usual, and cut back if it is too far above that. The rest of it still merges, since sound
work can be unusual: new data moves the weights much further than old. Only what cannot be sound is rejected.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_high, median_low

RECENT_ROUNDS = 8
FAR_APART = 10.0
"""Sizes that differ by this factor are not of the same kind of training."""
BUFFER_LEEWAY = 25.0
"""Buffers get this many times the limit. A variance grows with the square of its data, and is averaged, not added."""
MAX_SHARED_GROWTH = 1e7
"""Even if all learners agree on more, as a lone one always does."""

Size = tuple[float, int]
"""A norm, and the steps that produced it."""


@dataclass(frozen=True)
class Measured:
    norm: float
    steps: int
    tokens: int = 0
    weights_norm: float = 0.0
    """Of the fragment's published weights."""
    buffer_growth: float = 1.0

    @property
    def size(self) -> Size:
        return self.norm, self.steps


@dataclass(frozen=True)
class Screening:
    recent: tuple[Size, ...]
    """The usual size in each of the last rounds, this one included."""
    rejected: dict[str, str] = field(default_factory=dict)
    clipped: dict[str, float] = field(default_factory=dict)
    """The factor by which to scale a pseudo-gradient."""
    credited_tokens: dict[str, int] = field(default_factory=dict)
    buffers_dropped: frozenset[str] = frozenset()


def screen(measured: Mapping[str, Measured], recent: Sequence[Size], limit: float | None) -> Screening:
    """`limit` is the run's `outlier_ratio`."""
    if limit is None:
        return Screening(())  # sizes from before the guards were turned off would be no standard afterwards
    rejected = _diverged(measured, recent, limit)
    kept = {name: one for name, one in measured.items() if name not in rejected}
    if not kept:
        return Screening(tuple(recent), rejected)
    clipped, recent = _clip(kept, recent, limit)
    return Screening(tuple(recent), rejected, clipped, _credit(kept, limit), _wild_buffers(kept, limit))


def _usual(references: Iterable[Size], steps: int) -> float:
    """More steps may go proportionally further.

    Fewer earn no stricter limit, since a short stretch is less diluted by noise, and carries the same error feedback.
    """
    return max((norm * max(1.0, steps / max(1, its_steps)) for norm, its_steps in references), default=math.inf)


def _middle(sizes: Iterable[Size], high: bool) -> Size:
    _, norm, steps = (median_high if high else median_low)((norm / steps, norm, steps) for norm, steps in sizes)
    return norm, steps


def _diverged(measured: Mapping[str, Measured], recent: Sequence[Size], limit: float) -> dict[str, str]:
    """Far above the usual size, and larger than the weights themselves. Peers cannot vouch for that, however many."""
    moving = [one.size for one in measured.values() if one.norm > 0]
    references = recent or ([_middle(moving, high=False)] if moving else [])
    return {
        name: f"too large: {ratio:.3g} times the usual size, and larger than the weights"
        for name, one in measured.items()
        if one.norm > one.weights_norm and (ratio := one.norm / _usual(references, one.steps)) > max(FAR_APART, limit)
    }


def _clip(
    measured: Mapping[str, Measured], recent: Sequence[Size], limit: float
) -> tuple[dict[str, float], Sequence[Size]]:
    """The usual size is that of the recent rounds, or one that more than half of the learners have reached."""
    moving = {name: one for name, one in measured.items() if one.norm > 0}
    if not moving:
        return {}, recent
    # A learner that hardly moves, at a learning rate near zero perhaps, must not hold the others down.
    peers = {name: one for name, one in moving.items() if one.norm * FAR_APART >= _usual(recent[-1:], 1)} or moving
    references = list(recent)
    if len(peers) > 1 or not recent:
        references.append(_middle((one.size for one in peers.values()), high=not recent))
    factors = {name: limit * _usual(references, one.steps) / one.norm for name, one in moving.items()}
    clipped = {name: factor for name, factor in factors.items() if factor < 1}
    # A clipped size sets the standard only when there is no other, or a bad learner would ratchet it up.
    standard = [one.size for name, one in peers.items() if name not in clipped]
    standard = standard or [(one.norm * clipped[name], one.steps) for name, one in peers.items()]
    return clipped, (*recent, _middle(standard, high=True))[-RECENT_ROUNDS:]


def _credit(measured: Mapping[str, Measured], limit: float) -> dict[str, int]:
    """Learners do differ in their batches, as 8 GPUs do from 64, so a batch is believed up to the limit's square."""
    batches = {name: one.tokens / one.steps for name, one in measured.items() if one.tokens}
    usual = median_low(batches.values()) if batches else 0.0
    return {
        name: math.ceil(limit * usual * measured[name].steps)
        for name, batch in batches.items()
        if batch > limit * limit * usual
    }


def _wild_buffers(measured: Mapping[str, Measured], limit: float) -> frozenset[str]:
    usual = min(MAX_SHARED_GROWTH, median_low(one.buffer_growth for one in measured.values()))
    return frozenset(name for name, one in measured.items() if one.buffer_growth > BUFFER_LEEWAY * limit * usual)
