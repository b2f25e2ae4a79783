"""SGD with Nesterov momentum, as `torch.optim.SGD` defines it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from farflung.numerics import kernels
from farflung.numerics.codecs import TINY
from farflung.numerics.outer_optimizers.interface import OuterOptimizer
from farflung.schema.records import OuterStep


class Nesterov(OuterOptimizer):
    """With pseudo-gradient g, momentum m becomes μm + g, and the step is η(μm + g) with that new m."""

    def step(self, pseudo_gradient: Tensor, state: Sequence[Tensor], rates: OuterStep, scratch: Tensor) -> Tensor:
        (momentum,) = state
        torch.mul(momentum, rates.outer_momentum, out=scratch).add_(pseudo_gradient)
        # Without this, an idle weight's momentum would decay into slow denormals.
        torch.ops.aten.hardshrink.out(scratch, TINY, out=momentum)
        return torch.mul(momentum, rates.outer_momentum, out=scratch).add_(pseudo_gradient).mul_(rates.outer_lr)

    def descend(
        self, target: Tensor, total: Tensor, gains: Tensor, state: Sequence[Tensor], rates: OuterStep, scratch: Tensor
    ) -> None:
        (momentum,) = state
        if library := kernels.serving(target, momentum, total, gains):
            addresses = (tensor.data_ptr() for tensor in (momentum, total, gains))
            library.nesterov(target.data_ptr(), target.numel(), *addresses, rates.outer_lr, rates.outer_momentum)
        else:
            super().descend(target, total, gains, state, rates, scratch)
