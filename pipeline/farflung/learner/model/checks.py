"""Checking what Farflung infers about a parallel model. Every rank calls these at the same time, and all raise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from farflung.learner.model.frozen import sample
from farflung.learner.model.sharding.dtensors import gathers_in_order, has_expected_shape, is_distributed
from farflung.learner.model.sharding.flat import misplaced
from farflung.learner.model.sharding.shard_map import ShardMap
from farflung.learner.model.tensors import ModelTensors
from farflung.learner.ranks.group import RankGroup
from farflung.schema.errors import ModelMismatchError

COMPARED = 64
"""About so many tensors of replicas are."""


def check_placements(ranks: RankGroup, model: ModelTensors) -> None:
    """Ask the library that sharded the model whether each value lies where we take it to."""
    tensors: dict[str, Any] = {spec.name: model.places[spec.name].tensor() for spec in model.specs}
    held = {n: t for n, t in tensors.items() if is_distributed(t) and t.device_mesh.get_coordinate() is not None}
    one_of_each = {(t.shape, t.placements, t.device_mesh): name for name, t in held.items()}

    def require(holds: Callable[[Any], bool], names: list[str]) -> None:
        wrong = [name for name in names if not holds(held[name])]
        if wrong:
            raise misplaced("PyTorch", f"the DTensor {wrong[0]!r}")

    ranks.agree(lambda: require(has_expected_shape, list(held)))
    ranks.agree(lambda: require(gathers_in_order, list(one_of_each.values())))
    ranks.agree(model.flattening.check)


def check_replicas(ranks: RankGroup, model: ModelTensors, shard_map: ShardMap) -> None:
    """Ranks that hold the same parts of the same tensors are taken for replicas, so training must keep them equal."""
    wrappers = [root for root in model.roots if isinstance(root, DistributedDataParallel)]
    if not shard_map.has_replicas or any(wrapper.process_group.size() == ranks.size for wrapper in wrappers):
        return
    names, first = [spec.name for spec in model.specs if spec.role == "trainable"], shard_map.first_replica
    shards = {name: model.places[name].local_shard() for name in names[:: len(names) // COMPARED | 1]}
    reports = ranks.all_gather([sample(shard).numpy().tobytes() for shard in shards.values()])
    pairs = zip(shards.items(), reports[first], reports[ranks.rank], strict=True)
    different = [name for (name, shard), theirs, ours in pairs if _differ(theirs, ours, shard.local.dtype)]

    def judge() -> None:
        if len(different) > len(shards) / 2:
            raise ModelMismatchError(
                f"ranks {first} and {ranks.rank} were taken for replicas, but have trained {different[0]!r} and most "
                "other tensors to different values. Average their gradients, as DDP does; or let pipeline stages keep "
                "the whole model's names, and shard with DTensor; or pass separate learners their own group=. "
                "If these ranks started the run, start a new one"
            )

    ranks.agree(judge)


def _differ(theirs: bytes, ours: bytes, dtype: torch.dtype) -> bool:
    """By more than stochastic rounding or unlike devices would explain."""
    there, here = np.frombuffer(theirs), np.frombuffer(ours)
    return bool(np.linalg.norm(here - there) > 16 * torch.finfo(dtype).eps * np.linalg.norm(there))
