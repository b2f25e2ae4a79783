"""What every outer optimizer does with one chunk of a fragment."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from farflung.schema.layout import BLOCK
from farflung.schema.records import OuterStep


@dataclass(frozen=True)
class OuterOptimizer(ABC):
    """Turns a merged pseudo-gradient into a step. It holds no state itself: one object serves every fragment.

    Another machine must be able to replay a step to the same bits. So use only elementwise operations that round
    once (no norms, and no fused `alpha=` or `addcmul_`), and take rates from the recorded `OuterStep` alone.
    """

    state_vectors: int
    """How many fp32 vectors of a fragment's size it keeps. They start at zero, and are hashed and snapshotted."""

    @abstractmethod
    def step(self, pseudo_gradient: Tensor, state: Sequence[Tensor], rates: OuterStep, scratch: Tensor) -> Tensor:
        """Advance this chunk of each state vector in place, and return what to subtract from the parameters.

        All the tensors have the same size. `pseudo_gradient` and `scratch` may be overwritten, and returned.
        """

    def descend(
        self, target: Tensor, total: Tensor, gains: Tensor, state: Sequence[Tensor], rates: OuterStep, scratch: Tensor
    ) -> None:
        """Subtract the step from `target`. Override this only to fuse its passes over memory.

        The pseudo-gradient is `total` times a gain for each block, and `total` may be used up.
        """
        total.view(-1, BLOCK).mul_(gains)
        target.sub_(self.step(total, state, rates, scratch))
