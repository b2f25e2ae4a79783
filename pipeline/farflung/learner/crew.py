"""The ranks of one learner. The first leads: it alone talks to the run, and tells the others what to do with it."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import msgpack
import torch
import torch.distributed as dist
from torch import Tensor, nn

from farflung.core import errors
from farflung.core.errors import FarflungError, UsageError
from farflung.learner.slabs import Slab
from farflung.numerics.frames import as_bytes

T = TypeVar("T")
Stretch = tuple[Slab, int, int]

PATIENCE = timedelta(days=365)
"""Followers wait for as long as a pause lasts. A rank that dies closes its sockets, which ends the wait at once."""


def _ranks(model: nn.Module, group: Any) -> list[int]:
    if not (dist.is_available() and dist.is_initialized()):
        return [0]
    if group is None and isinstance(model, nn.Module):
        wrappers = (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel))
        group = next((wrapper.process_group for wrapper in wrappers), None)
        meshes = {mesh for p in model.parameters() if (mesh := getattr(p, "device_mesh", None)) is not None}
        if group is None and meshes:
            return sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})
    ranks = sorted(dist.get_process_group_ranks(group or dist.group.WORLD))
    if dist.get_rank() not in ranks:
        raise UsageError("this rank is not in the group= that it passed; pass the group of its own learner")
    return ranks


def describe(error: BaseException) -> tuple[str, str]:
    return type(error).__name__, str(error) if isinstance(error, FarflungError) else repr(error)


def revive(kind: str, message: str) -> FarflungError:
    """Another rank's error, as the same class where it is one of ours."""
    error: FarflungError = getattr(errors, kind, FarflungError)(message)
    return error


class Crew:
    """Has a Gloo group of its own, so it neither disturbs the script's collectives nor shares their timeout."""

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        self._ranks = _ranks(model, group)
        self.size = len(self._ranks)
        self.rank = self._ranks.index(dist.get_rank()) if self.size > 1 else 0
        self.leads = self.rank == 0
        self._group: Any = None
        if self.size > 1:
            partial = self.size < dist.get_world_size()
            self._group = dist.new_group(self._ranks, PATIENCE, "gloo", use_local_synchronization=partial)

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.size > 1 and tensor.numel():
            dist.broadcast(as_bytes(tensor), self._ranks[0], self._group)
        return tensor

    def share(self, value: Any = None) -> Any:
        """The leader's value, on every rank."""
        if self.size == 1:
            return value
        data = _to_tensor(value)
        size = int(self.broadcast(torch.tensor([len(data)], device="cpu")))
        return _from_tensor(self.broadcast(data if self.leads else _bytes(size)))

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the leader, and a follower's own alone."""
        if not self.leads:
            data = _to_tensor(value)
            self._send(torch.tensor([len(data)], device="cpu"))
            self._send(data)
            return [value]
        values = [value]
        for rank in range(1, self.size):
            size = int(self._receive(torch.tensor([0], device="cpu"), rank))
            values.append(_from_tensor(self._receive(_bytes(size), rank)))
        return values

    def agree(self, attempt: Callable[[], T]) -> T:
        """Run something on every rank. If it fails on one, it raises on all."""
        if self.size == 1:
            return attempt()
        try:
            result = attempt()
        except Exception as error:
            kind, message = describe(error)
            self.share(self.collect((kind, f"on rank {self.rank}: {message}")))
            raise
        if failures := [failure for failure in self.share(self.collect(None)) if failure]:
            raise revive(*failures[0])
        return result

    def start_sum(self, numbers: Sequence[int]) -> Callable[[], list[int]]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        work = dist.all_reduce(tensor, group=self._group, async_op=True)

        def result() -> list[int]:
            work.wait()
            return tensor.tolist()

        return result

    def gather(self, stretches: Sequence[Stretch], outs: Sequence[Tensor] = ()) -> None:
        """Fill the leader's flat `outs`. A shard travels from host to host, so no device holds more than its own."""
        held = []
        for number, (slab, start, stop) in enumerate(stretches):
            low, high = slab.overlap(start, stop)
            if low < high and self.leads:
                outs[number][low - start : high - start].copy_(slab.read(low, high))
            elif low < high and slab.sharded and slab.original:
                held.append((number, low, high))
        if not any(slab.sharded for slab, _, _ in stretches):
            return
        for rank, listed in enumerate(self.collect(held)):
            for number, low, high in listed:
                slab, start, _ = stretches[number]
                if self.leads:
                    part = torch.empty(high - low, dtype=slab.local.dtype, device="cpu")
                    outs[number][low - start : high - start].copy_(self._receive(part, rank))
                else:
                    self._send(slab.read(low, high).cpu())

    def _send(self, tensor: Tensor) -> None:
        dist.send(as_bytes(tensor), self._ranks[0], self._group)

    def _receive(self, tensor: Tensor, rank: int) -> Tensor:
        dist.recv(as_bytes(tensor), self._ranks[rank], self._group)
        return tensor


def _bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _to_tensor(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(msgpack.packb(value)), dtype=torch.uint8)


def _from_tensor(data: Tensor) -> Any:
    return msgpack.unpackb(data.numpy().data)
