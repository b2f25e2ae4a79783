"""This rank's shards of a published model, in host memory, for `load` and `follow`. Each rank reads for itself."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from farflung.learner.model.extra_state import ExtraState
from farflung.learner.model.sharding.regions import Region, Runs
from farflung.learner.model.tensors import ModelTensors
from farflung.ledger import versions
from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.ledger.saves import read_extra_state
from farflung.ledger.soundness import fetch_update
from farflung.ledger.weights import read_model
from farflung.numerics import deltas
from farflung.numerics.memory import zeros
from farflung.numerics.values import FragmentShape, FragmentValues, named_dtype
from farflung.schema.choices import CODEC_CHOICES
from farflung.schema.control import Checkpoint
from farflung.schema.layout import Layout, Piece, mismatch
from farflung.schema.records import Commit
from farflung.schema.settings import Settings


class PublishedShards:
    """They can `move_to` another version only if they are `exact`: in the run's precision, and not the model's."""

    def __init__(self, ledger: Ledger, model: nn.Module, checkpoint: str | None, exact: bool) -> None:
        self._ledger, self._model, self._layout = ledger, model, ledger.require_genesis().layout
        tensors = _fitting(self._layout, model)
        numbers = {name: number for number, spec in enumerate(self._layout.tensors) for name in spec.names}
        self._by_name: dict[str, tuple[Region, Tensor]] = {}
        self._by_number: dict[int, list[tuple[Region, Tensor]]] = defaultdict(list)
        """The model may have untied what the run has as one tensor."""
        for spec in tensors.specs:
            shard, number = tensors.places[spec.name].local_shard(), numbers[spec.name]
            dtype = named_dtype(self._layout.tensors[number].dtype) if exact else shard.local.dtype
            self._by_name[spec.name] = shard.region, zeros(shard.region.runs.numel, dtype)
            self._by_number[number].append(self._by_name[spec.name])
        self.version = read_model(ledger, checkpoint, self._by_number, self._put)

    def _put(self, piece: Piece, flat: Tensor) -> None:
        for region, packed in self._by_number[piece.tensor]:
            here, there = region.runs.overlap(Runs.span(piece.start, piece.stop))
            here.put(packed, there.take(flat))

    def _take(self, piece: Piece, flat: Tensor) -> bool:
        """Returns whether that was all of the piece."""
        region, packed = self._by_number[piece.tensor][0]
        here, there = region.runs.overlap(Runs.span(piece.start, piece.stop))
        there.put(flat, here.take(packed))
        return there.numel == piece.numel

    def move_to(self, targets: Sequence[Commit], checkpoint: Checkpoint | None = None) -> None:
        held = self.version.commits
        for target in (changed := [one for one in targets if one.nonce != held[one.fragment].nonce]):
            self._advance(target)
        if changed:
            self.version = replace(self.version, extra_state=read_extra_state(self._ledger, targets, checkpoint))

    def _advance(self, target: Commit) -> None:
        """One fragment, by its updates if that is the smaller download. If this raises, nothing has changed."""
        index, commits = target.fragment, self.version.commits
        fragment, shape = self._layout.fragments[index], FragmentShape(self._layout, index)

        def parts(values: FragmentValues) -> list[tuple[Piece, Tensor]]:
            spans = [(piece, values.parameters[span]) for piece, span in fragment.spans()]
            return [*spans, *zip(fragment.buffers, values.buffers, strict=True)]

        values = shape.empty()
        taken = [self._take(*part) for part in parts(values)]
        if not self._apply_updates(values, shape, commits[index], target, all(taken)):
            values = versions.values_at(self._ledger, target, shape)
        for part in parts(values):
            self._put(*part)
        self.version = replace(self.version, commits=(*commits[:index], target, *commits[index + 1 :]))

    def _apply_updates(
        self, values: FragmentValues, shape: FragmentShape, have: Commit, target: Commit, whole: bool
    ) -> bool:
        """Each update's hash is checked. That of the result can be only where a rank holds the `whole` fragment."""
        ledger, behind = self._ledger, target.version - have.version
        if have.generation != target.generation or not 0 < behind <= _far_behind(ledger.manifest.settings):
            return False
        try:
            for version in range(have.version + 1, target.version + 1):
                deltas.apply(fetch_update(ledger, ledger.require_commit(target.fragment, version)), shape, values)
            if whole:
                versions.check_values(values, target)
        except UNREADABLE:
            return False
        return True

    def fill_model(self) -> None:
        tensors = _fitting(self._layout, self._model)
        shards = {spec.name: tensors.places[spec.name].local_shard() for spec in tensors.specs}
        for name, shard in shards.items():
            if name not in self._by_name or shard.region != self._by_name[name][0]:
                raise mismatch([f"tensor {name!r} was untied or sharded anew while the model followed the run"])
        ExtraState(tensors).restore(self.version.extra_state)
        with torch.no_grad():
            for name, shard in shards.items():
                packed = self._by_name[name][1]
                if len(packed):
                    shard.put(Runs.span(0, len(packed)), packed)
            tensors.flattening.loaded()


def _far_behind(settings: Settings) -> float:
    """Beyond this many versions, a snapshot and the updates after it are on average the smaller download."""
    return 32 / CODEC_CHOICES[settings.download_codec].wire_bits + settings.snapshot_every / 2


def _fitting(layout: Layout, model: nn.Module) -> ModelTensors:
    """Raises unless the model is the run's."""
    tensors = ModelTensors(model, layout.ignored)
    theirs = {name: spec for spec in layout.tensors for name in (spec.name, *spec.aliases)}
    ours = {name: spec for spec in tensors.specs for name in (spec.name, *spec.aliases)}
    problems = [f"the run has a tensor {name!r} that this model lacks" for name in theirs if name not in ours]
    for name, spec in ours.items():
        if name not in theirs:
            problems.append(f"this model has a tensor {name!r} that the run lacks")
        elif spec.shape != theirs[name].shape:
            problems.append(
                f"tensor {name!r} has shape {list(spec.shape)} here and {list(theirs[name].shape)} in the run"
            )
        elif theirs.get(spec.name, theirs[name]) is not theirs[name]:
            problems.append(f"tensor {name!r} is tied to {spec.name!r} here and not in the run")
    if problems:
        raise mismatch(problems[:3])
    return tensors
