"""A whole published model, piece by piece."""

from collections.abc import Iterator

import torch
from torch import Tensor

from farflung.core.layout import Piece
from farflung.ledger import bundles, versions
from farflung.ledger.ledger import Ledger
from farflung.ledger.pins import published
from farflung.numerics.values import Shape, named_dtype
from farflung.transport.store import MissingError


def read_weights(ledger: Ledger, checkpoint: str | None = None) -> dict[str, Tensor]:
    """Every tensor of the model under its first name: the newest published ones, or a checkpoint's."""
    specs = ledger.require_genesis().layout.tensors
    tensors = [torch.empty(spec.shape, dtype=named_dtype(spec.dtype), device="cpu") for spec in specs]
    for piece, flat in _pieces(ledger, checkpoint):
        tensors[piece.tensor].view(-1)[piece.start : piece.stop] = flat
    return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}


def _pieces(ledger: Ledger, checkpoint: str | None) -> Iterator[tuple[Piece, Tensor]]:
    genesis = ledger.require_genesis()
    layout = genesis.layout
    for commit, fragment in zip(published(ledger, checkpoint), layout.fragments, strict=True):
        shape = Shape(layout, commit.fragment)
        try:
            values = versions.values_at(ledger, commit, shape)
        except MissingError:
            if checkpoint:
                raise
            _, values = versions.newest(ledger, commit.fragment, lambda head: versions.values_at(ledger, head, shape))  # noqa: B023
        yield from ((piece, values.parameters[span]) for piece, span in fragment.spans())
        yield from zip(fragment.buffers, values.buffers, strict=True)
    frozen = [index for index, spec in enumerate(layout.tensors) if spec.role == "frozen"]
    for part in genesis.base.parts:
        for piece, flat in zip(part.pieces, bundles.read_part(ledger, genesis.base, part), strict=True):
            yield piece.model_copy(update={"tensor": frozen[piece.tensor]}), flat
