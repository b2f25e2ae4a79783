"""A learner's pseudo-gradient, the published weights minus its own: encoding it, and carrying what is left of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from farflung.numerics.codecs import CODECS
from farflung.numerics.deltas import DeltaReader, DeltaWriter, chunks, differs, new_scratch
from farflung.numerics.feedback import Feedback
from farflung.numerics.values import FragmentShape, FragmentValues
from farflung.schema.layout import BLOCK, Fragment

ROUNDINGS = {torch.bfloat16: 1, torch.float16: 2}


class PseudoGradientEncoder:
    """For one fragment. The dtypes are those in which the model holds each of its pieces and buffers."""

    def __init__(self, fragment: Fragment, dtypes: Sequence[torch.dtype], buffer_dtypes: Sequence[torch.dtype]) -> None:
        spans = [span for _, span in fragment.spans()]
        self._rounded = [(span, dtype) for span, dtype in zip(spans, dtypes, strict=True) if dtype.itemsize < 4]
        self._fragment, self._buffer_dtypes = fragment, buffer_dtypes
        ends = [span.start for span in spans[1:]] + [fragment.numel]
        gaps = [place for span, end in zip(spans, ends, strict=False) for place in range(span.stop, end)]
        self._gaps = torch.tensor(gaps, dtype=torch.int64, device="cpu")

    def forms(self) -> Tensor:
        """For a device, a byte for each block: the place of its last value, plus `BLOCK` times its rounding."""
        forms = torch.full((self._fragment.numel // BLOCK,), BLOCK - 1, dtype=torch.uint8, device="cpu")
        for _, span in self._fragment.spans():
            forms[(span.stop - 1) // BLOCK] = (span.stop - 1) % BLOCK
        for span, dtype in self._rounded:
            forms[span.start // BLOCK : -(-span.stop // BLOCK)] += BLOCK * ROUNDINGS[dtype]
        return forms

    def encode(
        self,
        published: FragmentValues,
        captured: FragmentValues,
        feedback: Feedback | None,
        codec: str,
        compress: bool = True,
    ) -> tuple[bytes, Feedback | None]:
        """The payload, and what quantisation missed of it. `captured` is used up."""
        base, local = published.parameters, captured.parameters
        local.index_fill_(0, self._gaps, 0.0)
        for span, dtype in self._rounded:  # the model started from the published values as it could hold them
            for chunk in chunks(span.stop - span.start):
                exact = base[span][chunk]
                local[span][chunk].add_(exact - exact.to(dtype))
        error, scratch = None if codec == "fp32" else Feedback(len(local)), new_scratch(len(local))
        changed = self.changed(captured.buffers, published.buffers)
        writer = DeltaWriter(codec, len(local), changed, scratch, compress)
        for span in chunks(len(local)):
            pseudo_gradient = torch.sub(base[span], local[span], out=local[span])
            room = scratch[: len(pseudo_gradient)]
            if feedback:
                feedback.add_to(span, pseudo_gradient, room)
            writer.chunk(pseudo_gradient)
            if error:
                error.keep(span, CODECS[codec].fade(pseudo_gradient), room)
        return writer.finish(), error

    def carry_target(
        self,
        published: FragmentValues,
        drift: Sequence[bytes],
        sent: tuple[bytes, Feedback | None, Feedback | None] | None,
        keep: float,
        shape: FragmentShape,
        out: Tensor,
    ) -> FragmentValues:
        """T, such that `keep`·θ + (1 − `keep`)·T is the new version Θ plus `keep` times the model's unmerged work.

        That work is θ − S, where S is the weights that were `sent`, or else the old version. So T is Θ plus
        `keep` / (1 − `keep`) times Θ − S. S is not stored, since Θ − S is the `drift` plus the sent pseudo-gradient.
        """
        new, scratch = published.parameters, new_scratch(shape.numel)
        updates = [DeltaReader(payload, shape) for payload in drift]
        contribution = DeltaReader(sent[0], shape) if sent else None
        for span in chunks(shape.numel):
            gap, room = out[span].zero_(), scratch[: span.stop - span.start]
            for reader in updates:
                reader.codec.add([(reader.planes(len(gap)), None)], gap, room)
            for piece, dtype in self._rounded:  # as in `encode`
                if (start := max(piece.start, span.start)) < (stop := min(piece.stop, span.stop)):
                    old = new[start:stop] - out[start:stop]
                    out[start:stop].add_(old - old.to(dtype))
            if sent and contribution:
                contribution.codec.add([(contribution.planes(len(gap)), None)], gap, room)
                for feedback, sign in ((sent[1], -1), (sent[2], 1)):
                    if feedback:
                        feedback.add_to(span, gap, room, sign)
            gap.mul_(keep / (1 - keep)).add_(new[span])  # in two steps, which no machine fuses
        return FragmentValues(out, published.buffers)

    def changed(self, local: Sequence[Tensor], published: Sequence[Tensor]) -> dict[int, Tensor]:
        changed = {}
        for index, (new, old, dtype) in enumerate(zip(local, published, self._buffer_dtypes, strict=True)):
            if (moved := differs(new, old.to(dtype).to(old.dtype))).any():
                changed[index] = torch.where(moved, new, old)
        return changed
