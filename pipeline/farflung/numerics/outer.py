"""A fragment's outer step: merge the pseudo-gradients, step the outer optimizer, and publish through a codec."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from farflung.numerics import merge
from farflung.numerics.checksums import checksum
from farflung.numerics.codecs import CHUNK, CODECS
from farflung.numerics.cores import ONE_CORE, Cores
from farflung.numerics.deltas import DeltaReader, new_scratch, with_changed
from farflung.numerics.memory import on_disk, zeros
from farflung.numerics.outer_optimizers import OUTER_OPTIMIZERS, OuterOptimizer
from farflung.numerics.stretches import StretchReader, StretchWriter
from farflung.numerics.values import FragmentShape, FragmentValues, hash_tensors
from farflung.protocol.outer_rates import ORDINARY, Circumstances, damping, merge_method, outer_lr, outer_momentum
from farflung.schema.errors import CorruptError
from farflung.schema.layout import BLOCK
from farflung.schema.records import Merged, OuterStep
from farflung.schema.settings import Settings


@dataclass(eq=False)
class OuterState:
    """One fragment in a synchronizer. The values are fp32. The other vectors are widened to that a chunk at a time."""

    shape: FragmentShape
    values: FragmentValues
    optimizer: OuterOptimizer
    optimizer_state: list[Tensor]
    residual: Tensor
    """The part of the outer steps that quantisation has not yet published."""
    cores: Cores = ONE_CORE

    @classmethod
    def at_rest(
        cls,
        shape: FragmentShape,
        values: FragmentValues,
        optimizer: OuterOptimizer = OUTER_OPTIMIZERS["nesterov"],
        dtype: torch.dtype = torch.float32,
    ) -> "OuterState":
        optimizer_state = [zeros(shape.numel, dtype) for _ in range(optimizer.state_vectors)]
        return cls(shape, values, optimizer, optimizer_state, zeros(shape.numel, dtype))

    @property
    def nbytes(self) -> int:
        return sum(vector.nbytes for vector in (self.values.parameters, *self.outer_tensors()))

    def spill(self) -> None:
        """Move to temporary files, which the system keeps in memory only while it has room."""
        self.values.parameters, self.residual = on_disk(self.values.parameters), on_disk(self.residual)
        self.optimizer_state = [on_disk(vector) for vector in self.optimizer_state]

    def outer_tensors(self) -> list[Tensor]:
        """All that only synchronizers hold, in the order in which it is hashed and stored."""
        return [*self.optimizer_state, self.residual]

    def outer_hash(self) -> str:
        return hash_tensors(self.outer_tensors())

    def fingerprints(self) -> dict[str, Any]:
        """The fields of a commit record that identify this state."""
        calls: dict[str, Callable[[], object]] = {
            "outer_hash": self.outer_hash,  # the longest goes first
            "hash": self.values.hash,
            "checksum": partial(checksum, self.values.parameters),
        }
        cores = self.cores if self.shape.numel > CHUNK else ONE_CORE
        return dict(zip(calls, cores.run(list(calls.values())), strict=True))

    def step(
        self,
        settings: Settings,
        merged: Sequence[Merged],
        sources: Sequence[merge.Source],
        norms: Tensor,
        base: int = 1,
        circumstances: Circumstances = ORDINARY,
    ) -> tuple[bytes, OuterStep]:
        """Merge, take the outer step in place, and return the update that takes version `base` to the next."""
        shares = [m.share for m in merged]
        blend = merge.blend(merge_method(settings, circumstances), self.shape, shares, [m.clip for m in merged], norms)
        momentum = outer_momentum(settings, base, circumstances)
        summed = merge.accumulate(sources, blend.coefficients, self.shape, self.values.buffers, self.cores)
        gains = blend.gains(summed.squares, self.shape) * damping(settings, circumstances)
        outer_step = OuterStep(
            outer_lr=outer_lr(settings, shares, circumstances, momentum),
            outer_momentum=momentum,
            coefficients=blend.coefficients.numpy().tobytes(),
            gains=gains.numpy().tobytes(),
        )
        return self._publish(summed, gains, outer_step, settings.download_codec), outer_step

    def redo(self, outer_step: OuterStep, sources: Sequence[merge.Source], codec_name: str) -> None:
        """Repeat a recorded step whose update is lost."""
        self._publish(*self._recorded_sum(outer_step, sources), outer_step, codec_name)

    def _publish(self, summed: merge.Sum, gains: Tensor, outer_step: OuterStep, codec_name: str) -> bytes:
        codec, factors = CODECS[codec_name], self.shape.per_block(gains)

        def publish(stretch: slice) -> StretchWriter:
            scratch = new_scratch(stretch.stop - stretch.start)
            writer = StretchWriter(codec_name, self.shape.numel, summed.buffers, scratch)
            for parameters, residual, room in self._descend(stretch, summed.values, factors, outer_step, scratch):
                # Coding subtracts from the residual exactly what `replay` will. The parameters take a replica's path.
                codec.add([(writer.chunk(residual), None)], parameters, room)
                codec.fade(residual)
            return writer

        writer, *rest = self.cores.run([partial(publish, part) for part in self.cores.stretches(self.shape.numel)])
        for later in rest:
            writer.append(later)
        self.values.buffers = with_changed(self.values.buffers, summed.buffers)
        return writer.finish()

    def _recorded_sum(self, outer_step: OuterStep, sources: Sequence[merge.Source]) -> tuple[merge.Sum, Tensor]:
        pieces = len(self.shape.blocks)
        if (len(outer_step.coefficients), len(outer_step.gains)) != (4 * pieces * len(sources), 4 * pieces):
            raise CorruptError("a commit's coefficients do not fit its layout")
        coefficients, gains = (
            torch.frombuffer(bytearray(data), dtype=torch.float32)
            for data in (outer_step.coefficients, outer_step.gains)
        )
        return merge.accumulate(
            sources, coefficients.view(-1, pieces), self.shape, self.values.buffers, self.cores
        ), gains

    def replay(self, outer_step: OuterStep, sources: Sequence[merge.Source], update: bytes) -> None:
        """Repeat a recorded step. Reading the contributions comes first, and changes nothing if it fails."""
        summed, gains = self._recorded_sum(outer_step, sources)
        reader, factors = StretchReader(update, self.shape), self.shape.per_block(gains)

        def follow(stretch: slice, part: DeltaReader) -> None:
            scratch = new_scratch(stretch.stop - stretch.start)
            for parameters, residual, room in self._descend(stretch, summed.values, factors, outer_step, scratch):
                terms = [(part.planes(len(room)), None)]
                part.codec.add(terms, parameters, room)
                part.codec.add(terms, residual, room, sign=-1)
                part.codec.fade(residual)

        stretches = self.cores.stretches(self.shape.numel)
        self.cores.run([partial(follow, *part) for part in zip(stretches, reader.split(stretches), strict=True)])
        self.values.buffers = with_changed(self.values.buffers, reader.buffers())

    def _descend(
        self, stretch: slice, total: Tensor, gains: Tensor, outer_step: OuterStep, scratch: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Take each chunk's outer step in the residual, using up `total`. Yields its parameters, residual and room."""
        blocks = slice(stretch.start // BLOCK, stretch.stop // BLOCK)
        averaged = self.shape.per_block(self.shape.averaged.float())[blocks] if self.shape.averaged.any() else None
        columns = (gains[blocks] if averaged is None else gains[blocks] * (1 - averaged)).split(CHUNK // BLOCK)
        vectors = (self.values.parameters, total, self.residual, *self.optimizer_state)
        widened = [torch.empty_like(scratch) for _ in vectors[2:]] if self.residual.dtype != torch.float32 else []
        by_chunk = zip(columns, *(vector[stretch].split(CHUNK) for vector in vectors), strict=True)
        for number, (column, parameters, summed, *kept) in enumerate(by_chunk):
            room = scratch[: len(summed)]
            wide = [space[: len(summed)].copy_(chunk) for space, chunk in zip(widened, kept, strict=False)]
            residual, *state = wide or kept
            if averaged is not None:  # these take their mean, and the optimizer sees no change in them
                # The product is with 0 or 1, so it is exact whether or not it is fused.
                marks = averaged[number * (CHUNK // BLOCK) :][: len(column)]
                residual.view(-1, BLOCK).addcmul_(summed.view(-1, BLOCK), marks, value=-1)
            self.optimizer.descend(residual, summed, column, state, outer_step, room)
            yield parameters, residual, room
            for chunk, result in zip(kept, wide, strict=False):
                chunk.copy_(result)
