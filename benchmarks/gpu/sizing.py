"""How large each part is, and how the comparison of loss is fitted to the time that is left."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu.model import Shape

LEARNERS = 2
COST_OF_BOTH = 2.5
"""Both trainings, as a multiple of the bare steps of one. Learners that share a card take longer than one process."""
ROUND_S_A_PARAMETER = 10e-9
"""A guess, for a host with several cores. If it is too low, the effective H grows; the time does not."""
FEWEST_ROUNDS = 40
MOST_PASSES = 4


@dataclass(frozen=True)
class Scale:
    large: Shape
    """For goodput and memory."""
    sync_every: int
    enough_rounds: int
    ladder: tuple[Shape, ...]
    """For loss, from small to large."""
    rows: int
    """In one learner's batch, for loss."""
    fewest_steps: int
    most_steps: int
    text_bytes: int


_LADDER = ((128, 2), (256, 4), (384, 6), (512, 8), (768, 12), (1024, 16), (1536, 20))
SCALES = {
    "full": Scale(
        large=Shape(2048, 19, 32768, 1024),
        sync_every=100,
        enough_rounds=12,
        ladder=tuple(Shape(width, layers, 256, 256) for width, layers in _LADDER),
        rows=32,
        fewest_steps=1500,
        most_steps=20_000,
        text_bytes=1 << 27,
    ),
    "tiny": Scale(
        large=Shape(64, 1, 256, 16),
        sync_every=4,
        enough_rounds=3,
        ladder=(Shape(64, 1, 256, 16), Shape(64, 2, 256, 16)),
        rows=8,
        fewest_steps=50,
        most_steps=100,
        text_bytes=1 << 19,
    ),
}


def fit(scale: Scale, seconds: float, text_bytes: int, step_s: Callable[[Shape], float]) -> tuple[int, int]:
    """The largest rung that gets enough steps and rounds, or else the first, and the steps of each learner on it."""
    chosen = (0, 1)
    for rung, shape in enumerate(scale.ladder):
        if rung and FEWEST_ROUNDS * shape.parameters * ROUND_S_A_PARAMETER > seconds / 2:
            break
        steps = int(seconds / (COST_OF_BOTH * LEARNERS * step_s(shape)))
        if rung and steps < scale.fewest_steps:
            break
        most_of_text = MOST_PASSES * text_bytes // (LEARNERS * scale.rows * shape.context)
        chosen = rung, max(1, min(steps, scale.most_steps, most_of_text))
    return chosen
