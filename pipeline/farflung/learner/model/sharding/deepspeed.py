"""DeepSpeed with ZeRO stage 1, 2 or 3."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from farflung.learner.model.sharding.flat import FlatOptimizer, FlatParameter, Flattening, Segment, is_a
from farflung.schema.errors import ModelMismatchError


def _partition(parameter: Any, numel: int) -> Tensor:
    partition: Tensor = parameter.ds_tensor.data
    return partition[:numel]


def _refuse_the_unsupported(model: Sequence[nn.Module], zero: Any) -> None:
    def setting(name: str) -> Any:
        return getattr(zero, name, 0) or 0

    data_ranks = group.size() if (group := setting("dp_process_group")) else 0
    unsupported = {
        "pipeline engine": any(is_a(module, "PipelineModule") for module in model),
        "tensor or sequence parallelism": 0 < data_ranks < dist.get_world_size()
        or setting("sequence_parallel_size") > 1,
        "expert parallelism": setting("has_moe_layers"),
        "offload to NVMe": setting("swap_optimizer") or setting("params_in_nvme_and_cpu"),
        "ZeRO++": setting("zero_hpz_partition_size") > 1 or setting("zero_quantized_weights"),
        "mixed precision without ZeRO": is_a(zero, "DeepSpeedOptimizer") and not _is_zero(zero),
    }
    if found := [name for name, used in unsupported.items() if used]:
        raise ModelMismatchError(f"DeepSpeed's {found[0]} is not supported; use ZeRO stage 1, 2 or 3 without it")


def _is_zero(optimizer: object) -> bool:
    return is_a(optimizer, "DeepSpeedZeroOptimizer") or is_a(optimizer, "DeepSpeedZeroOptimizer_Stage3")


def find_deepspeed(modules: Sequence[nn.Module], optimizers: object) -> "DeepSpeed | None":
    """From the engine, or from its optimizer, which is all that a trainer shows its callbacks."""
    engines = [module for module in modules if is_a(module, "DeepSpeedEngine")]
    for holder in (*engines, *(optimizers if isinstance(optimizers, list | tuple) else [optimizers])):
        optimizer = holder if is_a(holder, "DeepSpeedOptimizer") else getattr(holder, "optimizer", None)
        if engines or is_a(optimizer, "DeepSpeedOptimizer"):
            _refuse_the_unsupported(modules, optimizer)
        if _is_zero(optimizer):
            return DeepSpeed(modules, optimizer)
    if any(
        hasattr(p, "ds_tensor") or hasattr(p, "_hp_mapping") for module in modules for p in module.parameters(False)
    ):
        raise ModelMismatchError("the model is under DeepSpeed's ZeRO; pass the engine that deepspeed.initialize gave")
    return None


class DeepSpeed(Flattening):
    """Stages 1 and 2 leave the parameters whole, and step partitions of fp32 copies. Stage 3 partitions both."""

    def __init__(self, modules: Sequence[nn.Module], zero: Any) -> None:
        self._zero = zero
        self._partitioned: dict[int, FlatParameter] = {}
        parameters: list[Any] = [parameter for module in modules for parameter in module.parameters(recurse=False)]
        for one in (parameter for parameter in parameters if hasattr(parameter, "ds_tensor")):
            start = min(one.ds_numel, one.ds_tensor.ds_numel * one.ds_process_group.rank())
            find = partial(_partition, one, min(one.ds_tensor.ds_numel, one.ds_numel - start))
            self._partitioned[id(one)] = FlatParameter(find, one.ds_shape, start, one.requires_grad)

    def parameters(self, module: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
        return ((name, self.find(module, name)) for name in module._parameters)

    def find(self, module: nn.Module, attribute: str) -> Tensor | None:
        parameter = dict.get(module._parameters, attribute)  # stage 3's own dict would gather it
        return self._partitioned[id(parameter)].tensor() if id(parameter) in self._partitioned else parameter

    def own_optimizers(self) -> list[Any]:
        return [self._zero]

    def optimizer(self, given: Any) -> FlatOptimizer:
        segments = (self._stage_3 if self._partitioned else _stage_1)(self._zero)
        return FlatOptimizer(self._zero.optimizer, dict(segments), masters=True)

    def _stage_3(self, zero: Any) -> Iterator[tuple[int, Segment | None]]:
        for vector, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            offset = 0
            for parameter in parameters:
                held: Any = self._partitioned[id(parameter)].tensor()
                yield id(held), Segment(vector, offset, len(held), held.farflung_stretch[1]) if len(held) else None
                offset += parameter.ds_tensor.ds_numel

    def written(self) -> None:
        if self._partitioned:
            self._zero.empty_partition_cache()


def _stage_1(zero: Any) -> Iterator[tuple[int, Segment | None]]:
    for vector, parameters in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True):
        for parameter in parameters:
            if (mapping := parameter._hp_mapping) is None:
                yield id(parameter), None
            else:
                ours, theirs = mapping.hp_fragment_address, mapping.lp_fragment_address
                yield id(parameter), Segment(vector, ours.start, ours.numel, theirs.start)
