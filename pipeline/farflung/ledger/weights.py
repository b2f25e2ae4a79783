"""A whole published model, piece by piece."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from farflung.ledger import bundles, versions
from farflung.ledger.extra_state import read_extra_state
from farflung.ledger.ledger import Ledger
from farflung.ledger.pins import published
from farflung.numerics.values import FragmentShape, named_dtype
from farflung.schema.layout import Piece
from farflung.schema.records import Commit
from farflung.transport.store.interface import MissingError


@dataclass(frozen=True)
class PublishedModel:
    weights: dict[str, Tensor]
    """Every tensor of the model, under its first name."""
    commits: tuple[Commit, ...]
    """Of each fragment, as it was read."""
    extra_state: dict[str, bytes]

    @property
    def versions(self) -> tuple[int, ...]:
        return tuple(commit.version for commit in self.commits)

    @property
    def tokens(self) -> int:
        return max(commit.token_count.total for commit in self.commits)


def read_weights(ledger: Ledger, checkpoint: str | None = None) -> dict[str, Tensor]:
    return read_model(ledger, checkpoint).weights


def read_model(ledger: Ledger, checkpoint: str | None = None) -> PublishedModel:
    """The newest published model, or a checkpoint's."""
    specs = ledger.require_genesis().layout.tensors
    tensors = [torch.empty(spec.shape, dtype=named_dtype(spec.dtype), device="cpu") for spec in specs]
    commits = published(ledger, checkpoint)
    for piece, flat in _pieces(ledger, commits, pinned=bool(checkpoint)):
        tensors[piece.tensor].view(-1)[piece.start : piece.stop] = flat
    return PublishedModel(
        {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)},
        tuple(commits),
        read_extra_state(ledger, commits),
    )


def _pieces(ledger: Ledger, commits: list[Commit], pinned: bool) -> Iterator[tuple[Piece, Tensor]]:
    """If clean-up has taken a version that is not `pinned`, the newest replaces it, in `commits` too."""
    genesis = ledger.require_genesis()
    layout = genesis.layout
    for commit, fragment in zip(commits, layout.fragments, strict=True):
        shape = FragmentShape(layout, commit.fragment)
        try:
            values = versions.values_at(ledger, commit, shape)
        except MissingError:
            if pinned:
                raise
            read = partial(versions.values_at, ledger, shape=shape)
            commits[commit.fragment], values = versions.newest(ledger, commit.fragment, read)
        yield from ((piece, values.parameters[span]) for piece, span in fragment.spans())
        yield from zip(fragment.buffers, values.buffers, strict=True)
    frozen = [index for index, spec in enumerate(layout.tensors) if spec.role == "frozen"]
    for part in genesis.base.parts:
        for piece, flat in zip(part.pieces, bundles.read_part(ledger, genesis.base, part), strict=True):
            yield piece.model_copy(update={"tensor": frozen[piece.tensor]}), flat
