"""Which part of a DTensor this rank holds."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from farflung.learner.model.sharding.regions import Region, Runs
from farflung.schema.errors import ModelMismatchError


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def region_of(tensor: Any, real: bool) -> Region:
    """`real` counts each complex number as two."""
    mesh, shape = tensor.device_mesh, (*tensor.shape, *((2,) if real and tensor.is_complex() else ()))
    if (coordinate := mesh.get_coordinate()) is None:
        return Region.flat(torch.Size(shape).numel(), 0, 0)
    return _region(shape, tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate))


@lru_cache(maxsize=4096)
def _region(
    shape: tuple[int, ...], placements: tuple[Any, ...], sizes: tuple[int, ...], coordinate: tuple[int, ...]
) -> Region:
    indices = [torch.arange(size, device="cpu") for size in shape]
    for placement, size, index in zip(placements, sizes, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            # FSDP2 shards again what tensor parallelism has sharded: a strided shard takes a chunk of each part.
            parts = _chunks(indices[placement.dim], getattr(placement, "split_factor", 1))
            indices[placement.dim] = torch.cat([_chunks(part, size)[index] for part in parts])
        elif not placement.is_replicate():
            raise ModelMismatchError(f"is placed as {placements}; redistribute it to Shard or Replicate")
    runs = (Runs.of(held.numpy(), held.numpy() + 1) for held in indices)
    return Region.box(shape, [tuple(zip(one.starts.tolist(), one.stops.tolist(), strict=True)) for one in runs])


def _chunks(indices: Tensor, count: int) -> list[Tensor]:
    size = -(-len(indices) // count)
    return [indices[number * size : (number + 1) * size] for number in range(count)]
