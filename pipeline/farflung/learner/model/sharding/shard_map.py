"""The whole model that a learner's ranks hold between them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import numpy as np

from farflung.learner.model.sharding.regions import Region
from farflung.learner.model.sharding.regroup import Holders
from farflung.learner.ranks.group import RankGroup
from farflung.schema.errors import ModelMismatchError
from farflung.schema.tensors import TensorSpec
from farflung.schema.wire import digest

K = TypeVar("K")


def gather_holders(ranks: RankGroup, regions: Iterable[tuple[K, Region]]) -> dict[K, Holders]:
    """Tensors that are sharded alike get the very same `Holders`. Only NumPy sees every tensor of every rank."""
    own, numbers = dict(regions), dict[Region, int]()
    chosen = np.array([numbers.setdefault(region, len(numbers)) for region in own.values()], dtype=np.int32)
    key_lists, list_of_rank = ranks.distinct(list(own))
    rows: dict[K, int] = {}
    places = [np.array([rows.setdefault(key, len(rows)) for key in keys], dtype=np.int64) for keys in key_lists]
    reports = ranks.all_gather([list(numbers), chosen.tobytes()])
    table = np.full((len(rows), ranks.size), -1, dtype=np.int32)
    """Which of its own regions each rank has of each tensor."""
    for rank, (_, their_choice) in enumerate(reports):
        table[places[list_of_rank[rank]], rank] = np.frombuffer(their_choice, np.int32)

    @cache
    def holders(row: bytes) -> Holders:
        found: Holders = {}
        for rank, number in enumerate(np.frombuffer(row, np.int32).tolist()):
            if number >= 0:
                found.setdefault(Region(*reports[rank][0][number]), []).append(rank)
        return found

    return {key: holders(table[row].tobytes()) for key, row in rows.items()}


def untiled(holders: Mapping[K, Holders], sizes: Iterable[tuple[K, int]]) -> list[K]:
    """The tensors whose regions do not come to just their size."""
    distinct = {id(one): one for one in holders.values()}
    totals = {key: sum(region.runs.numel for region in one) for key, one in distinct.items()}
    return [key for key, numel in sizes if totals[id(holders[key])] != numel]


def _different(what: str) -> ModelMismatchError:
    return ModelMismatchError(
        f"the ranks hold different models: {what}. Pipeline stages must keep the whole model's names; "
        "if the ranks are separate learners, pass each its own group="
    )


class ShardMap:
    """`held` has this rank's tensors, with their regions and dtypes. `leader` is its tensor-parallel leader."""

    def __init__(self, ranks: RankGroup, held: Sequence[tuple[TensorSpec, Region, str]], leader: int) -> None:
        reports, report_of_rank = ranks.distinct([(spec.model_dump(), dtype) for spec, _, dtype in held])
        specs: dict[str, TensorSpec] = {}
        self.dtypes: dict[str, str] = {}
        """The precision in which the model holds each tensor."""
        for tensors in reports:
            for described, dtype in tensors:
                name = described["name"]
                if name not in specs:
                    specs[name], self.dtypes[name] = TensorSpec.model_validate(described), dtype
                if (specs[name].shape, specs[name].role) != (described["shape"], described["role"]):
                    raise _different(f"tensor {name!r} has another shape or role on some")
        self.specs = list(specs.values())
        names = [frozenset(described["name"] for described, _ in tensors) for tensors in reports]
        _check_stages(set(names), specs)
        stage_of_report = [names.index(one) for one in names]
        stages = [stage_of_report[number] for number in report_of_rank]
        self.holders = gather_holders(ranks, ((spec.name, region) for spec, region, _ in held))
        for name in untiled(self.holders, ((name, spec.numel) for name, spec in specs.items())):
            raise ModelMismatchError(
                f"the shards of tensor {name!r} do not make up the whole; pass group= all the ranks of this learner"
            )
        everywhere = [list(range(ranks.size))]
        self.sharded = any(list(holders.values()) != everywhere for holders in self.holders.values())
        trained = digest(repr([(spec.name, region) for spec, region, _ in held if spec.role == "trainable"]).encode())
        all_leaders, all_trained = zip(*ranks.all_gather([leader, trained]), strict=True)
        self.first_replica = all_trained.index(trained)
        """The lowest rank that trains just what this one does."""
        self.has_replicas = len(set(all_trained)) < ranks.size
        leaders = sorted({its for its, stage in zip(all_leaders, stages, strict=True) if stage == stages[ranks.rank]})
        self.data_rank, self.data_ranks = leaders.index(leader), len(leaders)
        """Ranks with the same `data_rank` work on the same batch."""
        self.leads_stage = stages.index(stages[ranks.rank]) == ranks.rank
        leads_batch = ranks.size == 1 or ranks.members[ranks.rank] == leader
        self.counts_tokens = leads_batch and stages[ranks.rank] == stages[0]
        """True on one rank for each batch."""


def _check_stages(stages: set[frozenset[str]], specs: dict[str, TensorSpec]) -> None:
    """Stages that number their layers from 0 would pass for replicas. Only tied embeddings belong to several."""
    seen: set[str] = set()
    for stage in sorted(stages, key=sorted):
        if shared := sorted(n for n in stage & seen if not specs[n].embedding and "buffer" not in specs[n].role):
            raise _different(f"they share tensor {shared[0]!r}, but not all others")
        seen |= stage
