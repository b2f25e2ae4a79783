"""Moving values at full precision between the ranks that hold them in the model and those that work on them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from farflung.learner.model.sharding.local_shard import LocalShard
from farflung.learner.model.sharding.regions import Region, Runs
from farflung.learner.ranks.group import RankGroup
from farflung.schema.layout import Piece

_ALIGNMENT = 16

Holders = dict[Region, list[int]]
"""The ranks that hold each part of a tensor. Those in one list hold replicas."""


class _Move(NamedTuple):
    peer: int
    runs: Runs
    gathers: bool
    """Whether it is needed from holder to worker too. A worker reads its own replica, or else the first."""


class Item:
    """One tensor, with the runs of it that some ranks work on, as rank `me` sees it. No element has two workers."""

    def __init__(self, holders: Holders, workers: dict[int, Runs], dtype: torch.dtype, me: int) -> None:
        self.holders, self.workers, self.dtype = holders, workers, dtype
        self.own: list[tuple[Runs, Runs]] = []
        """Runs of our shard that we work on, and where they lie in our packed values."""
        self.held: list[_Move] = []
        """Runs of our shard that others work on."""
        self.worked: list[_Move] = []
        """Runs of our packed values that others hold."""
        shard_numel = 0
        for region, replicas in holders.items():
            shard_numel = region.runs.numel if me in replicas else shard_numel
            for worker in workers if me in replicas else workers.keys() & {me}:
                self._plan(me, replicas, worker, *region.runs.overlap(workers[worker]))
        alone = len(self.own) == 1 and not self.held and not self.worked
        self.is_our_whole_shard = alone and self.own[0][0].numel == shard_numel

    def _plan(self, me: int, replicas: list[int], worker: int, held: Runs, worked: Runs) -> None:
        if not held.numel:
            return
        source = worker if worker in replicas else replicas[0]
        if me != worker:
            self.held.append(_Move(worker, held, gathers=me == source))
            return
        if me in replicas:
            self.own.append((held, worked))
        self.worked += [_Move(holder, worked, gathers=holder == source) for holder in replicas if holder != me]


_Moves = Sequence[tuple[int, _Move]]
"""Each with the number of its item, in the order of the peers."""


def _by_peer(moves: Iterable[tuple[int, _Move]]) -> _Moves:
    return sorted(moves, key=lambda numbered: numbered[1].peer)


class Regroup:
    """Every rank builds it from the same numbered items, and calls its methods at the same time.

    They take this rank's local shard of each item and its packed runs, which are asked for only where they exist.
    """

    def __init__(self, ranks: RankGroup, items: Mapping[int, Item]) -> None:
        self._ranks, self._dtypes = ranks, {number: item.dtype for number, item in items.items()}
        self._own = [(number, *runs) for number, item in items.items() for runs in item.own]
        self._held = _by_peer((number, move) for number, item in items.items() for move in item.held)
        self._worked = _by_peer((number, move) for number, item in items.items() for move in item.worked)
        self.room = sum(self._sizes(self._held)) + sum(self._sizes(self._worked))
        """The bytes that an exchange sends and receives, at most."""
        needs = ranks.all_gather([any(move.gathers for _, move in self._held), bool(self._held)])
        self._gathers, self._scatters = (any(column) for column in zip(*needs, strict=True))

    def gather(self, shard: Callable[[int], LocalShard], packed: Callable[[int], Tensor]) -> None:
        for number, held, worked in self._own:
            worked.put(packed(number), shard(number).take(held))
        if self._gathers:
            self._exchange(
                [(number, move) for number, move in self._held if move.gathers],
                lambda number, runs: shard(number).take(runs),
                [(number, move) for number, move in self._worked if move.gathers],
                lambda number, runs, values: runs.put(packed(number), values),
            )

    def scatter(
        self,
        shard: Callable[[int], LocalShard],
        packed: Callable[[int], Tensor],
        keep: Callable[[int], float] = lambda _: 0.0,
    ) -> None:
        for number, held, worked in self._own:
            shard(number).put(held, worked.take(packed(number)), keep(number))
        if self._scatters:
            self._exchange(
                self._worked,
                lambda number, runs: runs.take(packed(number)),
                self._held,
                lambda number, runs, values: shard(number).put(runs, values, keep(number)),
            )

    def _exchange(
        self,
        sends: _Moves,
        take: Callable[[int, Runs], Tensor],
        receives: _Moves,
        put: Callable[[int, Runs, Tensor], None],
    ) -> None:
        sizes_out, sizes_in = self._sizes(sends), self._sizes(receives)
        outgoing, incoming = self._ranks.all_to_all_room(sum(sizes_out), sum(sizes_in))
        for number, runs, place in self._places(sends, outgoing):
            place.copy_(take(number, runs), non_blocking=place.is_cuda)
        self._ranks.transport.all_to_all(incoming, outgoing, sizes_in, sizes_out)
        for number, runs, place in self._places(receives, incoming):
            put(number, runs, place)

    def _room(self, number: int, move: _Move) -> int:
        return -(-move.runs.numel * self._dtypes[number].itemsize // _ALIGNMENT) * _ALIGNMENT

    def _sizes(self, moves: _Moves) -> list[int]:
        sizes = [0] * self._ranks.size
        for number, move in moves:
            sizes[move.peer] += self._room(number, move)
        return sizes

    def _places(self, moves: _Moves, data: Tensor) -> Iterator[tuple[int, Runs, Tensor]]:
        at = 0
        for number, move in moves:
            room = data[at : at + self._room(number, move)]
            yield number, move.runs, room.view(self._dtypes[number])[: move.runs.numel]
            at += len(room)


def _stretches(
    ranks: RankGroup,
    wanted: Mapping[int, Sequence[Piece]],
    holders: Callable[[int], Holders],
    dtype: Callable[[int], torch.dtype],
) -> tuple[Regroup, list[Piece], int]:
    """Also all the ranks' pieces in a row, and where ours begin."""
    listed = [(rank, piece) for rank in sorted(wanted) for piece in wanted[rank]]
    items = {
        number: Item(holders(piece.tensor), {rank: Runs.span(piece.start, piece.stop)}, dtype(piece.tensor), ranks.rank)
        for number, (rank, piece) in enumerate(listed)
    }
    return Regroup(ranks, items), [piece for _, piece in listed], sum(rank < ranks.rank for rank, _ in listed)


def read_stretches(
    ranks: RankGroup,
    wanted: Mapping[int, Sequence[Piece]],
    holders: Callable[[int], Holders],
    dtype: Callable[[int], torch.dtype],
    shard: Callable[[int], LocalShard],
    flats: Sequence[Tensor],
) -> None:
    """Each rank gets the pieces that it wants, in its `flats`. The callables take a tensor's number."""
    regroup, pieces, first = _stretches(ranks, wanted, holders, dtype)
    regroup.gather(lambda item: shard(pieces[item].tensor), lambda item: flats[item - first])


def write_stretches(
    ranks: RankGroup,
    offered: Mapping[int, Sequence[Piece]],
    holders: Callable[[int], Holders],
    dtype: Callable[[int], torch.dtype],
    shard: Callable[[int], LocalShard],
    flats: Sequence[Tensor],
) -> None:
    """The other way. `flats` are the pieces that this rank offers."""
    regroup, pieces, first = _stretches(ranks, offered, holders, dtype)
    regroup.scatter(lambda item: shard(pieces[item].tensor), lambda item: flats[item - first])
