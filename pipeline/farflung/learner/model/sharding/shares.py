"""Which rank works on which blocks of a fragment.

A block goes to a rank that holds its first value, so nearly all of a rank's share is already in its own shards.
Replicas split their blocks evenly. The fragment's *I/O rank* takes its buffers, and moves its payloads to and from
the store.
"""

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from farflung.learner.model.sharding.regions import NOTHING, Runs
from farflung.learner.model.sharding.regroup import Holders, Item, Regroup
from farflung.learner.model.sharding.whole_shards import WholeShards
from farflung.learner.ranks.group import RankGroup
from farflung.numerics.values import FragmentShape, named_dtype
from farflung.schema.layout import BLOCK, Fragment, Layout, Piece

_NO_OWNERS = np.zeros(0, dtype=np.uint16)


class _SharedPiece:
    """Which of a piece's blocks each rank works on. Replicas start at `turn`, so that small tensors spread out."""

    def __init__(self, piece: Piece, holders: Holders, turn: int, me: int) -> None:
        self._count = piece.blocks
        self.blocks: dict[int, Runs] = {}
        for region, ranks in holders.items():
            held = region.runs.clipped(piece.start, piece.stop)
            blocks = Runs.of(-((piece.start - held.starts) // BLOCK), -((piece.start - held.stops) // BLOCK))
            for number in range(len(ranks) if blocks.numel else 0):
                share = blocks.portion(blocks.numel * number // len(ranks), blocks.numel * (number + 1) // len(ranks))
                if share.numel:
                    self.blocks[ranks[(number + turn) % len(ranks)]] = share
        workers = {
            rank: Runs(piece.start + blocks.starts * BLOCK, np.minimum(piece.start + blocks.stops * BLOCK, piece.stop))
            for rank, blocks in self.blocks.items()
        }
        self.item = Item(holders, workers, torch.float32, me)

    @cached_property
    def owners(self) -> NDArray[np.uint16]:
        owners = np.zeros(self._count, dtype=np.uint16)
        for rank, blocks in self.blocks.items():
            owners[blocks.indices()] = rank
        return owners


class SharePlanner:
    """Most tensors are sharded like many others, and those share one plan. `skipped` ones are not the model's."""

    def __init__(
        self, ranks: RankGroup, layout: Layout, holders: Callable[[int], Holders], skipped: Collection[int]
    ) -> None:
        self.ranks, self.layout, self.holders, self.skipped = ranks, layout, holders, skipped
        self._plans: dict[tuple[int, int, int, int], _SharedPiece] = {}

    def plan(self, piece: Piece) -> _SharedPiece:
        holders = self.holders(piece.tensor)
        turn = piece.tensor % len(next(iter(holders.values())))
        key = (id(holders), piece.start, piece.stop, turn)  # the plan keeps them alive, and so their id
        if key not in self._plans:
            self._plans[key] = _SharedPiece(piece, holders, turn, self.ranks.rank)
        return self._plans[key]


class FragmentShare:
    """This rank's blocks, packed, make a smaller fragment that is coded and updated like a whole one."""

    def __init__(self, planner: SharePlanner, index: int, io_rank: int) -> None:
        ranks, layout, me = planner.ranks, planner.layout, planner.ranks.rank
        whole, self.io_rank, transfers = layout.fragments[index], io_rank, io_rank == me
        plans = [planner.plan(piece) for piece in whole.pieces]
        self.owners = np.concatenate([plan.owners for plan in plans]) if transfers and ranks.size > 1 else _NO_OWNERS
        """The rank of each block, if we are the I/O rank of several."""
        own, starts, stops = {}, [], []
        for number, ((piece, span), plan) in enumerate(zip(whole.spans(), plans, strict=True)):
            if (blocks := plan.blocks.get(me, NOTHING)).numel:
                own[number] = Piece(tensor=piece.tensor, start=0, stop=plan.item.workers[me].numel)
                starts += (span.start // BLOCK + blocks.starts).tolist()
                stops += (span.start // BLOCK + blocks.stops).tolist()
        self.blocks = Runs.of(starts, stops)
        """Where our blocks lie in the whole fragment."""
        self.fragment = Fragment(pieces=tuple(own.values()), buffers=whole.buffers if transfers else ())
        self.shape = FragmentShape(layout, self.fragment)
        self.spans = {number: span for number, (_, span) in zip(own, self.fragment.spans(), strict=True)}
        """Where our part of each of the whole fragment's pieces lies in our flat vector."""
        self.whole, items = WholeShards(), {}
        for number, (piece, plan) in enumerate(zip(whole.pieces, plans, strict=True)):
            if plan.item.is_our_whole_shard and piece.tensor not in planner.skipped:
                self.whole.add(layout.tensors[piece.tensor].name, self.spans[number])
            else:
                items[number] = plan.item
        for number, piece in enumerate(whole.buffers, len(whole.pieces)):
            dtype = named_dtype(layout.tensors[piece.tensor].dtype)
            items[number] = Item(
                planner.holders(piece.tensor), {io_rank: Runs.span(piece.start, piece.stop)}, dtype, me
            )
        self.regroup = Regroup(ranks, items)
        """For all that is not in `whole`. It numbers the whole fragment's pieces, and then its buffers."""
