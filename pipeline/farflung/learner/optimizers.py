"""The script's optimizers: checking them, resetting them, and moving their state out and in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from farflung.core.errors import ModelMismatchError, UsageError
from farflung.core.records import Bundle, OptimizerSave, Shaped
from farflung.core.wire import digest
from farflung.learner.slabs import Slab, is_distributed
from farflung.learner.tensors import ModelTensors, is_a
from farflung.learner.trees import pack_tree, unpack_tree
from farflung.numerics.values import dtype_name, named_dtype

_NEVER_WEIGHTS = re.compile("avg|moment|grad|sum|square|step|comp")
_OF_THIS_MACHINE = ("params", "param_names", "fused", "foreach", "capturable")
_SAMPLE = 4096


def unwrap_optimizer(optimizer: Any) -> Any:
    while is_a(optimizer, "AcceleratedOptimizer") or is_a(optimizer, "LightningOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _resembles(candidate: Any, parameter: Tensor, within: float) -> bool | None:
    """Whether a tensor holds nearly this parameter's values. None if the parameter's values cannot tell."""
    if not isinstance(candidate, Tensor) or not candidate.is_floating_point() or candidate.shape != parameter.shape:
        return False
    ours, theirs = (Slab(tensor).local.flatten()[:_SAMPLE] for tensor in (parameter, candidate))
    size = float(ours.float().norm()) if ours.is_floating_point() and ours.shape == theirs.shape else 0.0
    if not 0 < size < float("inf"):
        return None
    return float((theirs.to(ours.device).float() - ours.float()).norm()) <= within * size


class Optimizers:
    def __init__(self, given: Any, model: ModelTensors) -> None:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        self.all: list[Optimizer] = [unwrap_optimizer(optimizer) for optimizer in listed]
        names = {id(place.tensor()): name for name, place in reversed(model.places.items())}
        self._parameters: dict[tuple[int, str], Tensor] = {}
        for number, optimizer in enumerate(self.all):
            if not hasattr(optimizer, "param_groups") or not hasattr(optimizer, "state"):
                raise UsageError(f"a {type(optimizer).__name__} is not an optimizer; pass one, or a list of them")
            if is_a(optimizer, "ZeroRedundancyOptimizer"):
                raise ModelMismatchError("ZeroRedundancyOptimizer hides its state on other ranks; shard with FSDP2")
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                if id(parameter) not in names:
                    raise ModelMismatchError(
                        f"{type(optimizer).__name__} trains a tensor of shape {list(parameter.shape)} that is not a "
                        "parameter of the model, such as a master copy, which would undo every adopted fragment; "
                        "build it on the model's own parameters, after any wrapping"
                    )
                self._parameters[number, names[id(parameter)]] = parameter
            _refuse_hidden_copies(optimizer)
        self.fresh = self.empty
        """Whether the optimizers came without state, and so make their own when they first step."""
        self._masters: dict[tuple[int, str], bool] = {}
        self.slots: list[tuple[int, str, str]] = []
        kinds = [(number, type(self.all[number]).__name__, name) for number, name in self._parameters]
        self.signature = digest(pack_tree(sorted(kinds)))

    @property
    def empty(self) -> bool:
        return not any(any(optimizer.state.values()) for optimizer in self.all)

    def _state(self, number: int, name: str) -> dict[str, Any]:
        state: dict[str, Any] = self.all[number].state.get(self._parameters[number, name]) or {}
        return state

    def masters(self, name: str) -> Iterator[Tensor]:
        """State that holds a parameter's weights over again, and so must move when they do."""
        for number, optimizer in enumerate(self.all):
            if (number, name) not in self._parameters or type(optimizer).__module__.startswith("torch.optim"):
                continue
            for key, value in self._state(number, name).items():
                if (
                    self._is_master(number, key)
                    and getattr(value, "shape", None) == self._parameters[number, name].shape
                ):
                    yield value

    def _is_master(self, number: int, key: str) -> bool:
        if (number, key) not in self._masters:
            if "master" in str(key) or _NEVER_WEIGHTS.search(str(key)):
                return "master" in str(key)
            pairs = ((self._state(n, name), p) for (n, name), p in self._parameters.items() if n == number)
            answers = (_resembles(state[key], parameter, 0.25) for state, parameter in pairs if key in state)
            if (answer := next((answer for answer in answers if answer is not None), None)) is None:
                return False
            self._masters[number, key] = answer
        return self._masters[number, key]

    def reset(self) -> None:
        """Forget all history. An optimizer that had state before its first step may not be able to make it again."""
        for (number, name), parameter in self._parameters.items():
            if self.fresh:
                self.all[number].state.pop(parameter, None)
            masters, state = list(self.masters(name)), self._state(number, name)
            for key, value in state.items():
                if any(value is master for master in masters):
                    value.copy_(parameter)
                elif isinstance(value, Tensor):
                    value.zero_()
                elif key == "step":
                    state[key] = 0

    def hyperparameters(self) -> list[list[dict[str, Any]]]:
        return [[dict(_storable(group)) for group in optimizer.param_groups] for optimizer in self.all]

    def restore_hyperparameters(self, saved: Sequence[Sequence[Mapping[str, Any]]]) -> None:
        if [len(groups) for groups in saved] == [len(optimizer.param_groups) for optimizer in self.all]:
            for optimizer, groups in zip(self.all, saved, strict=True):
                for group, values in zip(optimizer.param_groups, groups, strict=True):
                    for key, value in values.items():
                        if isinstance(group.get(key), Tensor):
                            group[key].fill_(float(value))
                        else:
                            group[key] = value

    def describe(self) -> OptimizerSave:
        """The state as it now stands, less the contents of its tensors, which `slab` then gives by slot."""
        entries = [(*place, key, value) for place in self._parameters for key, value in self._state(*place).items()]
        tensors = {(number, name, key): value for number, name, key, value in entries if isinstance(value, Tensor)}
        for tensor in tensors.values():
            if tensor.layout != torch.strided:
                raise TypeError("a sparse tensor cannot be stored")
            Slab(tensor)
        self.slots = list(tensors)
        shapes = tuple(Shaped(shape=tuple(t.shape), dtype=dtype_name(t.dtype)) for t in tensors.values())
        return OptimizerSave(
            signature=self.signature,
            slots=tuple(self.slots),
            extras=pack_tree([list(entry) for entry in entries if not isinstance(entry[3], Tensor)]),
            master_keys=tuple(sorted({key for (n, name, key), t in tensors.items() if _among(t, self.masters(name))})),
            bundle=Bundle(tensors=shapes),
        )

    def slab(self, slot: int) -> Slab:
        number, name, key = self.slots[slot]
        return Slab(self._state(number, name)[key])

    def blank(self, save: OptimizerSave) -> list[Tensor]:
        """Tensors for a save to be read into, placed as the optimizer would place them."""
        tensors = []
        for (number, name, key), shaped in zip(save.slots, save.bundle.tensors, strict=True):
            parameter, dtype = self._parameters.get((number, name)), named_dtype(shaped.dtype)
            if parameter is None or torch.Size(shaped.shape).numel() > max(64, parameter.numel()) ** 2:
                raise ModelMismatchError(f"its state for {name!r} does not fit the model")
            if shaped.shape == tuple(parameter.shape) and key != "step":
                own = key not in save.master_keys and type(self.all[number]).__module__.startswith("torch.optim")
                tensors.append(torch.zeros_like(parameter, dtype=parameter.dtype if own else dtype))
            elif shaped.shape and is_distributed(parameter):
                raise ModelMismatchError(f"its {key} of {name!r} cannot be sharded like the parameter")
            else:
                defaults = self.all[number].defaults
                on_host = key == "step" and not (defaults.get("fused") or defaults.get("capturable"))
                tensors.append(torch.zeros(shaped.shape, dtype=dtype, device="cpu" if on_host else parameter.device))
        return tensors

    def install(self, save: OptimizerSave, tensors: Sequence[Tensor]) -> None:
        entries = [(*slot, tensor) for slot, tensor in zip(save.slots, tensors, strict=True)]
        for number, name, key, value in [*entries, *unpack_tree(save.extras)]:
            parameter = self._parameters[number, name]
            if key in save.master_keys and getattr(value, "shape", None) == parameter.shape:
                value.copy_(parameter)  # the saved ones are of an older version
            self.all[number].state.setdefault(parameter, {})[key] = value


def _among(tensor: Tensor, others: Iterator[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _storable(group: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in group.items():
        plain = isinstance(value, int | float | str | tuple) or (isinstance(value, Tensor) and value.numel() == 1)
        if plain and key not in _OF_THIS_MACHINE:
            yield key, value


def _tensors_in(thing: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(thing, Tensor):
        yield thing
    elif depth and isinstance(thing, list | tuple | dict):
        for item in thing.values() if isinstance(thing, dict) else thing:
            yield from _tensors_in(item, depth - 1)
    elif depth and isinstance(thing, Optimizer):
        yield from _tensors_in(thing.param_groups, 3)


def _refuse_hidden_copies(optimizer: Optimizer) -> None:
    """Master weights in `optimizer.state` are kept in step with the model. Anywhere else we cannot reach them."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    known = {id(parameter) for parameter in parameters}
    largest = sorted(parameters, key=lambda parameter: -parameter.numel())[:4]
    attributes = {name: value for name, value in vars(optimizer).items() if name != "state"}
    for parameter in largest:
        attributes |= {name: value for name, value in vars(parameter).items() if re.search("master|main_param", name)}
    for name, value in attributes.items():
        for tensor in _tensors_in(value, 3):
            if id(tensor) not in known and any(_resembles(tensor, parameter, 0.01) for parameter in largest):
                raise ModelMismatchError(
                    f"{type(optimizer).__name__} keeps master weights in {name!r}, which would undo every adopted "
                    "fragment; use an optimizer that keeps them in its state, or fp32 parameters with autocast"
                )
