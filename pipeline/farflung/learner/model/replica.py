"""The model of a learner, across all its ranks. Every rank has this object, and calls its methods at the same time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from farflung.learner.model.checks import check_placements, check_replicas
from farflung.learner.model.devices import StagingBuffer
from farflung.learner.model.frozen import sample
from farflung.learner.model.optimizers import Optimizers
from farflung.learner.model.roles import Roles
from farflung.learner.model.sharding.local_shard import LocalShard, locals_of
from farflung.learner.model.sharding.regions import Region, Runs
from farflung.learner.model.sharding.regroup import Holders, read_stretches
from farflung.learner.model.sharding.shard_map import ShardMap
from farflung.learner.model.sharding.shares import FragmentShare, SharePlanner
from farflung.learner.model.sharding.topology import tensor_parallel_leader
from farflung.learner.model.tensors import ModelTensors
from farflung.learner.ranks.group import RankGroup
from farflung.numerics.memory import zeros
from farflung.numerics.state_dicts import pack_tree
from farflung.numerics.values import FragmentShape, FragmentValues, dtype_name, hash_tensors, named_dtype
from farflung.protocol.learner.isotropy import Isotropy
from farflung.protocol.learner.saves import SMALL_BYTES
from farflung.schema.layout import Layout, Piece, check_same_model
from farflung.schema.wire import digest

MAX_PART_BYTES = 64 << 20


class Replica:
    def __init__(
        self, ranks: RankGroup, model: object, optimizers: Any, ignore: object = None, also_sync: object = None
    ) -> None:
        self.ranks = ranks
        self.model = ranks.agree(lambda: ModelTensors(model, ignore, optimizers))
        self.optimizers = ranks.agree(lambda: Optimizers(optimizers, self.model))
        self.roles = ranks.agree(lambda: Roles(self.model, self.optimizers.held(), also_sync))
        self.io_ranks = [0]
        """The ranks that can reach the store."""
        self.staging = StagingBuffer(torch.device("cpu"), 0)
        self.map_shards()
        self.roles.check_patterns(self.shard_map.specs)
        check_placements(ranks, self.model)
        self._captures = 0

    def map_shards(self) -> None:
        self.model.reshard()
        shards = ((spec, self.model.places[spec.name].local_shard()) for spec in self.model.specs)
        held = [(spec, shard.region, dtype_name(shard.local.dtype)) for spec, shard in shards]
        self.shard_map = ShardMap(self.ranks, held, tensor_parallel_leader(nn.ModuleList(self.model.roots), self.ranks))

    def use_layout(self, layout: Layout) -> None:
        """Take the run's layout, whose tensors may be in another order than ours, and share its fragments out."""
        self.layout = layout
        ranks, ignored = self.ranks, self.model.ignored
        self.skipped = {index: spec for index, spec in enumerate(layout.tensors) if ignored.covers(spec)}
        """The run's tensors that this learner ignores."""
        kept = [spec for index, spec in enumerate(layout.tensors) if index not in self.skipped]
        ranks.agree(lambda: ignored.check_covers(layout.ignored, self.model.places))
        if any(ranks.all_gather(ranks.agree(lambda: self.roles.follow(kept)))):
            self.map_shards()
        ranks.agree(lambda: check_same_model(kept, self.shard_map.specs))
        kinds = set().union(*ranks.distinct(self.optimizers.kinds(list(self.skipped.values())))[0])
        late = {spec.name for spec in layout.tensors if spec.averaged}  # an optimizer may hold these by now, or not yet
        self.signature = digest(pack_tree(sorted(kind for kind in kinds if kind[2] not in late)))
        """Optimizer state moves only between learners with equal signatures."""
        self._stand_ins = {
            index: torch.zeros(spec.shape, dtype=named_dtype(spec.dtype), device="cpu")
            for index, spec in self.skipped.items()
            if index % ranks.size == ranks.rank and spec.role != "frozen"
        }
        """For the skipped tensors. They hold the published values, so contributions say that those have not moved."""
        self.shapes = [FragmentShape(layout, index) for index in range(len(layout.fragments))]
        planner = SharePlanner(ranks, layout, self._holders, self.skipped)
        self.shares = [
            FragmentShare(planner, index, self.io_ranks[index % len(self.io_ranks)])
            for index in range(len(layout.fragments))
        ]
        trainable = (self.model.places[spec.name] for spec in self.model.specs if spec.role == "trainable")
        self.device = next((place.local_shard().local.device for place in trainable), torch.device("cpu"))
        self.isotropy = Isotropy.of(layout, self.device.type == "cuda", {kind[1] for kind in kinds})
        self._allocate()

    def _allocate(self) -> None:
        """Now, where a lack of memory stops the join, and not in some later step."""
        self.largest_share = max(share.shape.room for share in self.shares)
        largest_of_all = max(self.ranks.all_gather(max(share.shape.numel for share in self.shares)))
        self.part_bytes = min(MAX_PART_BYTES, max(SMALL_BYTES, 2 * largest_of_all))
        """Of an optimizer's save."""
        self.staging.close()
        self.staging = StagingBuffer(self.device, max(self.largest_share, self.part_bytes // 4))
        self.ranks.prepare_all_to_all(
            self.device, max(share.regroup.room for share in self.shares) + 2 * self.part_bytes
        )

    def _holders(self, tensor: int) -> Holders:
        spec = self.layout.tensors[tensor]
        if tensor in self.skipped:
            return {Region.flat(spec.numel): [tensor % self.ranks.size]}
        return self.shard_map.holders[spec.name]

    def _local_shard(self, tensor: int) -> LocalShard:
        if tensor in self._stand_ins:
            return LocalShard(self._stand_ins[tensor])
        return self.model.places[self.layout.tensors[tensor].name].local_shard()

    def dtype(self, tensor: int) -> torch.dtype:
        """In which precision this learner holds a tensor."""
        spec = self.layout.tensors[tensor]
        return named_dtype(spec.dtype if tensor in self.skipped else self.shard_map.dtypes[spec.name])

    def _items(self, index: int) -> Sequence[Piece]:
        return (*self.layout.fragments[index].pieces, *self.layout.fragments[index].buffers)

    def _packed(self, index: int, flat: Tensor, buffers: Sequence[Tensor], item: int) -> Tensor:
        first_buffer = len(self.layout.fragments[index].pieces)
        return flat[self.shares[index].spans[item]] if item < first_buffer else buffers[item - first_buffer]

    def _whole_shards(self, index: int) -> list[Tensor]:
        return locals_of(self.model.parameters(self.shares[index].whole.names))

    def capture(self, index: int, out: FragmentValues) -> None:
        """Copy our share into `out`, which is on the model's device. Gaps are left as they are."""
        self.model.reshard()
        self._captures += 1
        if self._captures.bit_count() == 1:  # ever more seldom, since it waits for the device
            check_replicas(self.ranks, self.model, self.shard_map)
        items, share = self._items(index), self.shares[index]
        share.whole.read(self._whole_shards(index), out.parameters)
        packed = partial(self._packed, index, out.parameters, out.buffers)
        share.regroup.gather(lambda item: self._local_shard(items[item].tensor), packed)

    def adopt(self, index: int, keep: float, flat: Tensor, published: FragmentValues) -> None:
        """Mix the ranks' shares in. `flat` is ours, on the model's device. Buffers take their published values."""
        self.model.reshard()
        items, share, pieces = self._items(index), self.shares[index], self.layout.fragments[index].pieces

        def carries(item: int) -> bool:
            """Ignored tensors have no work to keep."""
            return item < len(pieces) and items[item].tensor not in self.skipped

        with self._moving_masters(pieces if self.optimizers.may_have_masters else ()):
            share.whole.write(self._whole_shards(index), flat, keep)
            share.regroup.scatter(
                lambda item: self._local_shard(items[item].tensor),
                lambda item: self._packed(
                    index, flat if carries(item) else published.parameters, published.buffers, item
                ),
                lambda item: keep if carries(item) else 0.0,
            )
        self.model.flattening.written()

    @contextmanager
    def _moving_masters(self, pieces: Sequence[Piece]) -> Iterator[None]:
        """Moving them as far as the parameters keeps what they have gathered below the parameters' precision."""
        moving = []
        for piece in pieces:
            for master in self.optimizers.masters(self.layout.tensors[piece.tensor].name):
                ours, theirs = LocalShard(master), self._local_shard(piece.tensor)
                runs: Runs = ours.region.runs.clipped(piece.start, piece.stop)
                if runs.numel:
                    here, there = (shard.region.runs.overlap(runs)[0] for shard in (ours, theirs))
                    moving.append((ours, here, theirs, there, theirs.take(there).clone()))
        yield
        for ours, here, theirs, there, before in moving:
            old = ours.take(here)
            ours.put(here, theirs.take(there).to(old) + (old - before.to(old)).nan_to_num_(0.0, 0.0, 0.0))

    def read(self, wanted: Mapping[int, Sequence[Piece]], exact: bool = True) -> list[Tensor]:
        """Bring stretches of the model to the ranks that want them, in its own precision or else in the run's."""
        self.model.reshard()
        dtype = self.dtype if exact else lambda tensor: named_dtype(self.layout.tensors[tensor].dtype)
        flats = [zeros(piece.numel, dtype(piece.tensor)) for piece in wanted.get(self.ranks.rank, ())]
        read_stretches(self.ranks, wanted, self._holders, dtype, self._local_shard, flats)
        return flats

    def sample(self) -> list[str]:
        """Each rank's digest of a few values of every trainable tensor."""
        self.model.reshard()
        shards = (self.model.places[spec.name].local_shard() for spec in self.model.specs if spec.role == "trainable")
        return self.ranks.all_gather(hash_tensors(sample(shard).float() for shard in shards))
