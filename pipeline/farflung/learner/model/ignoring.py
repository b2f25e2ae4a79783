"""`ignore=`: the tensors that are each learner's own."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from farflung.learner.model.patterns import Patterns, as_argument
from farflung.numerics.values import named_dtype
from farflung.schema.errors import ModelMismatchError
from farflung.schema.layout import TensorSpec


class Ignored(Patterns):
    def __init__(self, given: object) -> None:
        super().__init__(given, "ignore")

    def covers(self, spec: TensorSpec) -> bool:
        return all(name in self for name in spec.names)

    def check_covers(self, patterns: Sequence[str], exchanged: Iterable[str]) -> None:
        """Refuse a learner that would exchange a tensor which the run was started without."""
        theirs = Ignored(patterns)
        if name := next((name for name in exchanged if name in theirs), None):
            raise ModelMismatchError(
                f"the run was started without tensor {name!r}, which is each learner's own; "
                f"pass ignore={sorted({*patterns, *self.patterns})!r} to join"
            )


def ignore_argument(names: Iterable[str]) -> str:
    """What to type to ignore these tensors."""
    return as_argument("ignore", names)


def stand_in(spec: TensorSpec) -> Tensor:
    """Takes the place of a tensor that the run has and this learner ignores, on one of its ranks.

    It holds the published values, so the learner's contributions say that the tensor has not moved.
    """
    return torch.zeros(spec.shape, dtype=named_dtype(spec.dtype), device="cpu")
