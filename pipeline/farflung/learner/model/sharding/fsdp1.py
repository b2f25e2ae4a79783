"""`FullyShardedDataParallel`, with or without `use_orig_params`. It offers no public way to its shards."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from farflung.learner.model.sharding.flat import FlatOptimizer, FlatParameter, Flattening, Segment


def _stretch(flat: Any, offset: int, numel: int) -> Tensor:
    shard: Tensor = getattr(flat, "_local_shard", flat.data)  # it appears at the first forward pass
    return shard[offset : offset + numel]


class FSDP1(Flattening):
    def __init__(self, wrappers: list[Any]) -> None:
        self._wrappers = wrappers
        self._flattened: dict[nn.Module, dict[str, FlatParameter]] = {}
        self._segments: dict[int, dict[int, Segment | None]] = {}
        """By the `id` of each tensor that an optimizer may hold, the parameters in it."""
        for wrapper in wrappers:
            if wrapper._handle is not None:
                self._take(wrapper._handle.flat_param)

    def _take(self, flat: Any) -> None:
        originals = flat._params or [None] * len(flat._shapes)
        for info, shard, shape, original in zip(
            flat._param_infos, flat._shard_param_infos, flat._shapes, originals, strict=True
        ):
            offset, numel, start = (
                (shard.offset_in_shard, shard.numel_in_shard, shard.intra_param_start_idx)
                if shard.in_shard
                else (0,) * 3
            )
            stepped = flat if original is None else original
            parameter = FlatParameter(partial(_stretch, flat, offset, numel), shape, start, stepped.requires_grad)
            self._flattened.setdefault(info.module, {})[info.param_name] = parameter
            segment = Segment(stepped, offset if original is None else 0, numel, start) if numel else None
            self._segments.setdefault(id(stepped), {})[id(parameter.tensor())] = segment
        for tied in flat._shared_param_infos:
            parameter = self._flattened[tied.prim_module][tied.prim_param_name]
            self._flattened.setdefault(tied.module, {})[tied.param_name] = parameter

    def parameters(self, module: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
        flattened = self._flattened.get(module, {})
        yield from ((name, parameter.tensor()) for name, parameter in flattened.items())
        yield from ((n, p) for n, p in module._parameters.items() if n not in flattened and n != "_flat_param")

    def find(self, module: nn.Module, attribute: str) -> Tensor | None:
        parameter = self._flattened.get(module, {}).get(attribute)
        return parameter.tensor() if parameter else module._parameters.get(attribute)

    def optimizer(self, given: Any) -> FlatOptimizer:
        segments: dict[int, Segment | None] = {}
        for stepped in (parameter for group in given.param_groups for parameter in group["params"]):
            segments |= self._segments.get(id(stepped)) or {id(stepped): Segment(stepped, 0, stepped.numel(), 0)}
        return FlatOptimizer(given, segments, masters=False)

    def written(self) -> None:
        """After a forward pass with no backward one, the root keeps its gathered copy, and would use it again."""
        for wrapper in self._wrappers:
            if wrapper._handle is not None and wrapper._is_root is not None and wrapper._handle.uses_sharded_strategy:
                wrapper._handle.reshard(True)
                wrapper._handle.post_reshard()
