"""The outer optimizer: Nesterov SGD, whose steps are published through a codec."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from farflung.core.errors import CorruptError
from farflung.core.layout import BLOCK
from farflung.core.outer_rates import outer_lr, outer_momentum
from farflung.core.records import Merged, Recipe
from farflung.core.settings import Settings
from farflung.numerics import kernels, merge
from farflung.numerics.changes import ChangeReader, ChangeWriter, chunks, new_scratch, with_changed
from farflung.numerics.codecs import CODECS, TINY
from farflung.numerics.memory import zeros
from farflung.numerics.values import Shape, Values, hash_tensors


@dataclass
class OuterState:
    """One fragment in a synchronizer: 12 bytes a parameter."""

    shape: Shape
    values: Values
    momentum: Tensor
    residual: Tensor
    """The part of the outer steps that quantisation has not yet published."""

    @classmethod
    def at_rest(cls, shape: Shape, values: Values) -> "OuterState":
        return cls(shape, values, zeros(shape.numel), zeros(shape.numel))

    def outer_hash(self) -> str:
        return hash_tensors([self.momentum, self.residual])

    def step(
        self,
        settings: Settings,
        merged: Sequence[Merged],
        sources: Sequence[merge.Source],
        norms: Tensor,
        base: int = 1,
    ) -> tuple[bytes, Recipe]:
        """Merge, take the outer step in place, and return the update that takes version `base` to the next."""
        shares = [m.share for m in merged]
        blend = merge.blend(settings.merge, self.shape, shares, [m.clip for m in merged], norms)
        summed = merge.accumulate(sources, blend.coefficients, self.shape, self.values.buffers)
        total, buffers, gains = summed.values, summed.buffers, blend.gains(summed.squares, self.shape)
        recipe = Recipe(
            outer_lr=outer_lr(settings, shares),
            outer_momentum=outer_momentum(settings, base),
            coefficients=blend.coefficients.numpy().tobytes(),
            gains=gains.numpy().tobytes(),
        )
        codec, scratch, factors = CODECS[settings.download_codec], new_scratch(len(total)), self.shape.per_block(gains)
        writer = ChangeWriter(settings.download_codec, len(total), buffers, scratch)
        for span in chunks(len(total)):
            self._nesterov(span, total, factors, recipe, scratch)
            # Coding subtracts from the residual exactly what `replay` will. The parameters take every replica's path.
            planes = writer.chunk(self.residual[span])
            codec.add([(planes, None)], self.values.parameters[span], scratch[: span.stop - span.start])
        self.values.buffers = with_changed(self.values.buffers, buffers)
        return writer.finish(), recipe

    def replay(self, recipe: Recipe, sources: Sequence[merge.Source], update: bytes) -> None:
        """Repeat a recorded step. Reading the contributions comes first, and changes nothing if it fails."""
        pieces = len(self.shape.blocks)
        if (len(recipe.coefficients), len(recipe.gains)) != (4 * pieces * len(sources), 4 * pieces):
            raise CorruptError("a commit's coefficients do not fit its layout")
        coefficients, gains = (
            torch.frombuffer(bytearray(data), dtype=torch.float32) for data in (recipe.coefficients, recipe.gains)
        )
        total = merge.accumulate(sources, coefficients.view(-1, pieces), self.shape, self.values.buffers).values
        reader, scratch, factors = (
            ChangeReader(update, self.shape),
            new_scratch(len(total)),
            self.shape.per_block(gains),
        )
        for span in chunks(len(total)):
            self._nesterov(span, total, factors, recipe, scratch)
            room = scratch[: span.stop - span.start]
            terms = [(reader.planes(len(room)), None)]
            reader.codec.add(terms, self.values.parameters[span], room)
            reader.codec.add(terms, self.residual[span], room, sign=-1)
        self.values.buffers = with_changed(self.values.buffers, reader.buffers())

    def _nesterov(self, span: slice, total: Tensor, gains: Tensor, recipe: Recipe, scratch: Tensor) -> None:
        """Add one chunk's outer step to the residual, using up that chunk of `total`."""
        change, momentum, residual = total[span], self.momentum[span], self.residual[span]
        gains, rates = gains[span.start // BLOCK : span.stop // BLOCK], (recipe.outer_lr, recipe.outer_momentum)
        if library := kernels.serving(residual, momentum, change, gains):
            addresses = (tensor.data_ptr() for tensor in (momentum, change, gains))
            library.nesterov(residual.data_ptr(), residual.numel(), *addresses, *rates)
            return
        change.view(-1, BLOCK).mul_(gains)
        step = torch.mul(momentum, recipe.outer_momentum, out=scratch[: len(change)]).add_(change)
        torch.ops.aten.hardshrink.out(step, TINY, out=momentum)  # or an idle weight's would decay into slow denormals
        torch.mul(momentum, recipe.outer_momentum, out=step).add_(change).mul_(recipe.outer_lr)
        residual.sub_(step)
