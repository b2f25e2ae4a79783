"""An optimizer's state to and from the store. Every I/O rank takes one part at a time, all side by side.

A part holds stretches of the whole, unsharded tensors, so a learner of any shape can read any other's.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from farflung.learner.disk_cache import DiskCache
from farflung.learner.model.optimizers import Slot
from farflung.learner.model.replica import Replica
from farflung.learner.model.sharding.local_shard import LocalShard, whole_shape
from farflung.learner.model.sharding.regions import Region
from farflung.learner.model.sharding.regroup import Holders, read_stretches, write_stretches
from farflung.learner.model.sharding.shard_map import gather_holders, untiled
from farflung.learner.saves.script_state import agree_or_mismatch
from farflung.ledger import bundles
from farflung.ledger.ledger import Ledger
from farflung.numerics.memory import zeros
from farflung.numerics.state_dicts import pack_tree, unpack_tree
from farflung.numerics.values import dtype_name, named_dtype
from farflung.protocol.learner.saves import SMALL_BYTES
from farflung.schema.errors import ModelMismatchError
from farflung.schema.layout import Piece
from farflung.schema.records import Bundle, OptimizerSave, Shaped
from farflung.transport.progress import Progress

AVERAGES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "acc_delta")
"""Moving averages of gradients, whose noise is far above bfloat16's rounding. Other state may not bear that."""


def _coarsen(flat: Tensor) -> None:
    """Keep three of bfloat16's seven bits of mantissa. That adds 3% of noise, and the entropy coder does the rest."""
    if flat.dtype == torch.bfloat16 and flat.isfinite().all():
        flat.view(torch.int16).add_(8).bitwise_and_(-16)


class OptimizerParts:
    _save: OptimizerSave
    """The one that is being written or read."""

    def __init__(self, replica: Replica, ledger: Ledger | None, cache: DiskCache) -> None:
        self.replica, self._ranks, self._ledger, self._cache = replica, replica.ranks, ledger, cache
        self._precision = "exact"
        self._pinned = zeros(replica.part_bytes // 4 if replica.staging.staged else 0)
        replica.staging.pin(id(self), self._pinned)
        self._holders: dict[Slot, Holders] = {}
        self._regions: dict[Slot, Region] = {}
        self._incoming: dict[Slot, Tensor] = {}

    def _holders_of(self, number: int) -> Holders:
        return self._holders.get(self._save.slots[number], {})

    def _dtype(self, number: int) -> torch.dtype:
        return named_dtype(self._save.bundle.tensors[number].dtype)

    def _describe_own(self) -> Any:
        entries = self.replica.optimizers.entries()
        tensors = {slot: value for slot, value in entries.items() if isinstance(value, Tensor)}
        self._regions = {slot: LocalShard(tensor).region for slot, tensor in tensors.items()}
        return (
            [(slot, tuple(whole_shape(tensor)), dtype_name(tensor.dtype)) for slot, tensor in tensors.items()],
            pack_tree({slot: value for slot, value in entries.items() if slot not in tensors}),
            sorted(self.replica.optimizers.master_keys()),
        )

    def describe(self, precision: str) -> OptimizerSave:
        """The state as it now stands, less the contents of its tensors. A small one is kept exactly."""
        meaning = "the optimizer's state cannot be saved"
        described, _ = self._ranks.distinct(agree_or_mismatch(self._ranks, meaning, self._describe_own))
        listed, packed, masters = zip(*described, strict=True)
        shapes = {slot: (shape, dtype) for theirs in listed for slot, shape, dtype in theirs}
        extras = {slot: value for theirs in packed for slot, value in unpack_tree(theirs).items()}
        self._holders = gather_holders(self._ranks, self._regions.items())
        if untiled(self._holders, ((slot, math.prod(shape)) for slot, (shape, _) in shapes.items())):
            raise ModelMismatchError(f"{meaning}, since the ranks' parts of it do not make up a whole")
        large = sum(math.prod(shape) * named_dtype(dtype).itemsize for shape, dtype in shapes.values()) > SMALL_BYTES
        self._precision = precision if large else "exact"
        averages = [] if self._precision == "exact" else [slot for slot in shapes if slot[2] in AVERAGES]
        narrowed = {slot for slot in averages if shapes[slot][1] == "float32"}
        shapes |= {slot: (shapes[slot][0], "bfloat16") for slot in narrowed}
        shaped = {form: Shaped(shape=form[0], dtype=form[1]) for form in set(shapes.values())}
        self._save = OptimizerSave(
            narrowed=tuple(number for number, slot in enumerate(shapes) if slot in narrowed),
            signature=self.replica.signature,
            slots=tuple(shapes),
            extras=pack_tree([[*slot, value] for slot, value in extras.items()]),
            master_keys=tuple(sorted({key for theirs in masters for key in theirs})),
            bundle=Bundle(tensors=tuple(map(shaped.__getitem__, shapes.values()))),
        )
        return self._save

    def plan(self) -> list[tuple[Piece, ...]]:
        """The parts that go up together lie far apart, or one rank of a pipeline would have to send them all."""
        parts = bundles.plan_parts(self._save.bundle.tensors, self.replica.part_bytes)
        steps = -(-len(parts) // len(self.replica.io_ranks))
        return [part for first in range(steps) for part in parts[first::steps]]

    def read(self, pieces: Sequence[Sequence[Piece]]) -> Callable[[], list[Tensor]]:
        """Bring each part to its I/O rank's host memory. The returned call waits for ours, and is for the background.

        The memory is that of the last part, so that one must have gone up.
        """
        slots, optimizers, staging = self._save.slots, self.replica.optimizers, self.replica.staging

        def own_shards() -> dict[int, LocalShard]:
            numbers = {piece.tensor for part in pieces for piece in part if slots[piece.tensor] in self._regions}
            shards = {number: optimizers.local_shard(slots[number]) for number in numbers}
            if changed := [n for n, shard in shards.items() if shard.region != self._regions[slots[n]]]:
                raise KeyError(slots[changed[0]])
            return shards

        shards = agree_or_mismatch(self._ranks, "the optimizer's state changed shape while it was saved", own_shards)
        wanted = dict(zip(self.replica.io_ranks, pieces, strict=False))
        own = wanted.get(self._ranks.rank, ())
        host = self._pinned if staging.staged else zeros(self.replica.part_bytes // 4 if own else 0)
        with staging.outbound(host) as vector:
            read_stretches(
                self._ranks, wanted, self._holders_of, self._dtype, shards.__getitem__, self._cut(vector, own)
            )
        flats, arrived = self._cut(host, own), staging.wait
        coarse = [slots[piece.tensor][2] in AVERAGES and self._precision == "compact" for piece in own]

        def finish() -> list[Tensor]:
            arrived()
            for flat in compress(flats, coarse):
                _coarsen(flat)
            return flats

        return finish

    def _cut(self, vector: Tensor, pieces: Sequence[Piece]) -> list[Tensor]:
        """The widest dtypes come first, so that each piece is aligned with no gaps between."""
        room, flats = vector.view(torch.uint8), {}
        for number, piece in sorted(enumerate(pieces), key=lambda pair: -self._dtype(pair[1].tensor).itemsize):
            size = piece.numel * self._dtype(piece.tensor).itemsize
            flats[number], room = room[:size].view(self._dtype(piece.tensor)), room[size:]
        return [flats[number] for number in range(len(pieces))]

    def load(self, save: OptimizerSave, between_parts: Callable[[], None]) -> None:
        """The optimizer is untouched unless the whole save can be read."""
        try:
            self._expect(save)
            progress = Progress(self._ranks.runtime, "downloading the optimizer's parts")
            for first in range(0, len(save.bundle.parts), len(self.replica.io_ranks)):
                if self._ranks.leads:
                    progress.reach(first, len(save.bundle.parts))
                between_parts()
                self._download(first)
            install = partial(self.replica.optimizers.install, save, self._incoming)
            agree_or_mismatch(self._ranks, "it does not fit", install)
        finally:
            self._incoming = {}

    def _expect(self, save: OptimizerSave) -> None:
        self._save = save
        sizes = {spec.name: spec.numel for spec in self.replica.layout.tensors}

        def blank() -> dict[Slot, Tensor]:
            for (_, name, _), shaped in zip(self._save.slots, self._save.bundle.tensors, strict=True):
                if name not in sizes or math.prod(shaped.shape) > max(64, sizes[name]) ** 2:
                    raise ModelMismatchError(f"its state for {name!r} does not fit the model")
            return self.replica.optimizers.blank(self._save)

        self._incoming = agree_or_mismatch(self._ranks, "it does not fit", blank)
        regions = ((slot, LocalShard(tensor).region) for slot, tensor in self._incoming.items())
        self._holders = gather_holders(self._ranks, regions)

    def _download(self, first: int) -> None:
        """The parts from `first` on, one for each I/O rank."""
        save, me = self._save, self._ranks.rank
        parts = dict(zip(self.replica.io_ranks, save.bundle.parts[first:], strict=False))

        def read() -> list[Tensor]:
            if self._ledger is None or me not in parts:
                return []
            return bundles.read_part(self._ledger, save.bundle, parts[me], self._cache.part(parts[me].ref))

        flats = self._ranks.agree(read)
        write_stretches(
            self._ranks,
            {rank: part.pieces for rank, part in parts.items()},
            self._holders_of,
            self._dtype,
            lambda number: LocalShard(self._incoming[save.slots[number]]),
            flats,
        )
