"""The outer optimizers, by name.

To add one, write a subclass of `OuterOptimizer` in a new file here, and give it a line in `farflung.schema.choices`.
"""

from importlib import import_module

from farflung.numerics.outer_optimizers.interface import OuterOptimizer
from farflung.schema.choices import OUTER_OPTIMIZER_CHOICES

__all__ = ["OUTER_OPTIMIZERS", "OuterOptimizer"]

OUTER_OPTIMIZERS: dict[str, OuterOptimizer] = {
    name: getattr(import_module(f"{__name__}.{choice.module}"), choice.class_name)(choice.state_vectors)
    for name, choice in OUTER_OPTIMIZER_CHOICES.items()
}
