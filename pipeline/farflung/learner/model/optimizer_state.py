"""One optimizer's state by parameter, wherever it really keeps that."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from farflung.learner.model import schedule_free
from farflung.learner.model.sharding.dtensors import is_distributed
from farflung.learner.model.sharding.flat import FlatOptimizer, Segment, is_a
from farflung.learner.model.sharding.local_shard import LocalShard, as_stretch, is_wrapper, whole_shape
from farflung.schema.errors import ModelMismatchError

_NEVER_WEIGHTS = re.compile("avg|moment|grad|sum|square|step|comp")
_SAMPLE = 4096


def resembles(candidate: Any, parameter: Tensor, within: float) -> bool | None:
    """Whether a tensor holds nearly this parameter's values. None if the parameter's values cannot tell."""
    if not isinstance(candidate, Tensor) or not candidate.is_floating_point() or candidate.shape != parameter.shape:
        return False
    ours, theirs = (LocalShard(tensor).local.flatten()[:_SAMPLE] for tensor in (parameter, candidate))
    size = float(ours.float().norm()) if ours.is_floating_point() and ours.shape == theirs.shape else 0.0
    if not 0 < size < float("inf"):
        return None
    return float((theirs.to(ours.device).float() - ours.float()).norm()) <= within * size


def _held(optimizer: Any) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


class OptimizerState:
    """An ordinary optimizer's. Under `ZeroRedundancyOptimizer`, each rank has the state of some of the parameters."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.inner: Any = getattr(optimizer, "optim", None) if is_a(optimizer, "ZeroRedundancyOptimizer") else optimizer
        """The one that has the state."""
        if not hasattr(self.inner, "state"):
            raise ModelMismatchError("ZeroRedundancyOptimizer with overlap_with_ddp hides its state; turn that off")
        self._partition = None if self.inner is optimizer else set(map(id, _held(self.inner)))
        self._is_torchs = type(self.inner).__module__.startswith("torch.optim")
        self.schedule_free = schedule_free.is_schedule_free(self.inner)
        self.may_have_masters = not self._is_torchs
        self._masters = dict.fromkeys(schedule_free.SEQUENCES if self.schedule_free else (), True)
        self._outline = self._held_now()

    def _held_now(self) -> list[int]:
        return list(map(id, _held(self.optimizer)))

    @property
    def outdated(self) -> bool:
        """Whether the optimizer has been given other parameters since this was made."""
        return self._held_now() != self._outline

    def trained(self) -> Mapping[int, Tensor | None]:
        """The parameters that it trains now, by `id`, each with the tensor that it holds for it."""
        return {id(parameter): parameter for parameter in _held(self.optimizer)}

    def holds(self, parameter: Tensor) -> bool:
        return self._partition is None or id(parameter) in self._partition

    def of(self, parameter: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self.inner.state.get(parameter) or {}
        return state

    def master_keys(self, parameter: Tensor) -> list[str]:
        """State that holds a parameter's weights over again, and so must move when they do."""
        state = {} if self._is_torchs else self.of(parameter)
        return [k for k, v in state.items() if self._is_master(k) and getattr(v, "shape", None) == parameter.shape]

    def masters(self, parameter: Tensor) -> Iterator[Tensor]:
        return (self.of(parameter)[key] for key in self.master_keys(parameter))

    def _is_master(self, key: str) -> bool:
        if key not in self._masters:
            if "master" in str(key) or _NEVER_WEIGHTS.search(str(key)):
                return "master" in str(key)
            answers = (resembles(state[key], p, 0.25) for p, state in self.inner.state.items() if key in state)
            if (answer := next((answer for answer in answers if answer is not None), None)) is None:
                return False
            self._masters[key] = answer
        return self._masters[key]

    def reset(self, parameter: Tensor, drop: bool) -> None:
        """Forget all history. Unless `drop`, the optimizer may not be able to make its state again."""
        if drop or self._is_quantised(parameter):
            self.inner.state.pop(parameter, None)
        masters, state = self.master_keys(parameter), self.of(parameter)
        for key, value in state.items():
            if key in masters:
                value.copy_(parameter)
            elif isinstance(value, Tensor):
                value.zero_()
            elif key == "step":
                state[key] = 0

    def _is_quantised(self, stepped: Tensor) -> bool:
        """Zeros would wipe an 8-bit optimizer's code books. Such optimizers make their state as they first step."""
        tensors = (value for value in self.inner.state.get(stepped, {}).values() if isinstance(value, Tensor))
        return any(one.dtype.itemsize == 1 or is_wrapper(LocalShard(one).local) for one in tensors)

    def blank(self, parameter: Tensor, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For saved state to be read into, placed as the optimizer would place it."""
        if shape == tuple(whole_shape(parameter)) and key != "step":
            return self._like(parameter, dtype)
        if shape and is_distributed(parameter):
            raise ModelMismatchError(f"its {key} cannot be sharded like the parameter")
        defaults = getattr(self.inner, "defaults", {})
        on_host = key == "step" and not (defaults.get("fused") or defaults.get("capturable"))
        return torch.zeros(shape, dtype=dtype, device="cpu" if on_host else parameter.device)

    def _like(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(parameter, dtype=parameter.dtype if self._is_torchs else dtype)

    def install(self, parameter: Tensor, key: str, value: Any) -> None:
        self.inner.state.setdefault(parameter, {})[key] = value


class FlatState(OptimizerState):
    """That of an optimizer which steps long vectors, cut back into the parameters' own."""

    def __init__(self, flat: FlatOptimizer) -> None:
        super().__init__(flat.inner)
        self._flat, self.may_have_masters = flat, flat.masters
        if self.schedule_free:
            raise ModelMismatchError(
                f"{type(self.inner).__name__} is schedule-free, and its copies of the weights cannot follow an adopted "
                "fragment under FSDP1 or DeepSpeed; use FSDP2 or DDP"
            )

    def trained(self) -> Mapping[int, Tensor | None]:
        return dict.fromkeys(self._flat.segments)

    def holds(self, parameter: Tensor) -> bool:
        return self._flat.segments[id(parameter)] is not None

    def _segment(self, parameter: Tensor) -> Segment:
        segment = self._flat.segments[id(parameter)]
        assert segment is not None
        return segment

    def _cut(self, vector: Tensor, parameter: Tensor) -> Tensor:
        segment = self._segment(parameter)
        part = vector.detach().view(-1)[segment.offset : segment.offset + segment.numel]
        return as_stretch(part, whole_shape(parameter), segment.start)

    def of(self, parameter: Tensor) -> dict[str, Any]:
        if not self.holds(parameter):
            return {}
        vector = self._segment(parameter).vector
        return {
            key: self._cut(value, parameter) if isinstance(value, Tensor) and value.shape == vector.shape else value
            for key, value in super().of(vector).items()
        }

    def master_keys(self, parameter: Tensor) -> list[str]:
        return []

    def masters(self, parameter: Tensor) -> Iterator[Tensor]:
        if self._flat.masters and self.holds(parameter):
            vector = self._segment(parameter).vector
            if vector.untyped_storage().data_ptr() != parameter.untyped_storage().data_ptr():  # or it is no copy
                yield self._cut(vector, parameter)

    def reset(self, parameter: Tensor, drop: bool) -> None:
        if self.holds(parameter):
            if self._is_quantised(self._segment(parameter).vector):
                del self.inner.state[self._segment(parameter).vector]
            super().reset(parameter, drop=False)
            if isinstance((state := super().of(self._segment(parameter).vector)).get("step"), int):
                state["step"] = 0
        for master in self.masters(parameter):  # an adoption only moves them, which does not mend a diverged one
            ours, theirs = LocalShard(master), LocalShard(parameter)
            master.copy_(theirs.take(theirs.region.runs.overlap(ours.region.runs)[0]))

    def _like(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        segment = self._segment(parameter)
        return as_stretch(segment.vector.new_zeros(segment.numel), whole_shape(parameter), segment.start)

    def install(self, parameter: Tensor, key: str, value: Any) -> None:
        vector = self._segment(parameter).vector
        if hasattr(value, "farflung_stretch"):
            if key not in super().of(vector):
                super().install(vector, key, torch.zeros_like(vector))
            self._cut(super().of(vector)[key], parameter).copy_(value)
        else:
            super().install(vector, key, value)
