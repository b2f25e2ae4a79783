"""The ranks of one learner, and their collectives. The first rank leads: it decides, and all share the work."""

import socket
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import msgpack
import torch
import torch.distributed as dist
from torch import Tensor

from farflung.learner.ranks.calls import Calls
from farflung.learner.ranks.marshalling import describe, revive

T = TypeVar("T")

PATIENCE = timedelta(days=365)
"""Followers wait for as long as a pause lasts. A rank that dies closes its sockets, which ends the wait at once."""


class RankGroup:
    """Has Gloo groups of its own, so it neither disturbs the script's collectives nor shares their timeout.

    `members` are ranks of the world. `group` is a group of the script's that holds just those, if there is one.
    """

    def __init__(self, members: Sequence[int] = (0,), group: Any = None) -> None:
        self.members, self.size = list(members), len(members)
        self.rank = self.members.index(dist.get_rank()) if self.size > 1 else 0
        self.leads = self.rank == 0
        self._made: list[Any] = []
        self._group: Any = self._new_group("gloo", PATIENCE) if self.size > 1 else None
        mail = self._new_group("gloo", PATIENCE) if self.size > 1 else None
        if self.size > 1 and group is None:
            group = dist.group.WORLD if self.size == dist.get_world_size() else self._new_group(None, None)
        self._backend = group
        self.calls = Calls(mail, self.rank, self.size)

    def _new_group(self, backend: str | None, timeout: timedelta | None) -> Any:
        partial = self.size < dist.get_world_size()
        self._made.append(dist.new_group(self.members, timeout, backend, use_local_synchronization=partial))
        return self._made[-1]

    def close(self, together: bool = False) -> None:
        """Only ranks that leave `together` can destroy their groups without waiting for each other."""
        self.calls.close()
        while together and self._made and dist.is_initialized():
            dist.destroy_process_group(self._made.pop())

    def disband(self) -> None:
        """Go on without the other ranks, which no longer answer."""
        self.close()
        self.size, self.calls = 1, Calls(None, 0, 1)

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, which is plain data. Lists come back as tuples."""
        if self.size == 1:
            return [value]
        if not dist.is_initialized():
            raise RuntimeError("the process group has been destroyed; leave the run before destroying it")
        data = torch.frombuffer(bytearray(msgpack.packb(value)), dtype=torch.uint8)
        sizes = self.start_sum([len(data) * (rank == self.rank) for rank in range(self.size)])()
        parts = [torch.zeros(max(sizes), dtype=torch.uint8, device="cpu") for _ in sizes]
        parts[self.rank][: len(data)] = data
        dist.all_gather(parts, parts[self.rank].clone(), self._group)
        packed = (part[:size].numpy().data for part, size in zip(parts, sizes, strict=True))
        return [msgpack.unpackb(one, use_list=False, strict_map_key=False) for one in packed]

    def agree(self, attempt: Callable[[], T]) -> T:
        """Run something on every rank. If it fails on one, it raises on all."""
        if self.size == 1:
            return attempt()
        try:
            result = attempt()
        except Exception as error:
            kind, message = describe(error)
            self.all_gather((kind, f"on rank {self.rank}: {message}"))
            raise
        if failure := next(filter(None, self.all_gather(None)), None):
            raise revive(*failure)
        return result

    def across_nodes(self, willing: bool) -> list[int]:
        """The ranks that are willing, in an order that takes one of every node before a second of any."""
        taken: Counter[str] = Counter()
        turns = {}
        for rank, host in enumerate(self.all_gather(socket.gethostname() if willing else None)):
            if host is not None:
                turns[rank] = taken[host]
                taken[host] += 1
        return sorted(turns, key=turns.__getitem__)

    def start_sum(self, numbers: Sequence[int], timeout_s: float | None = None) -> Callable[[], list[int]]:
        return self.calls.sums.start(numbers, timeout_s)

    @property
    def device(self) -> torch.device:
        """Where the model's backend wants its tensors."""
        if "nccl" in dist.get_backend(self._backend) and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def all_to_all(self, outgoing: Tensor, sizes_out: list[int], sizes_in: list[int]) -> Tensor:
        """Bytes, over the model's own backend. Only the script's thread may use that."""
        incoming = outgoing.new_empty(sum(sizes_in))
        dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, self._backend)
        return incoming
