"""The script's optimizers: checking them, resetting them, and moving their state out and in."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from farflung.learner.model import schedule_free
from farflung.learner.model.optimizer_state import FlatState, OptimizerState, resembles
from farflung.learner.model.sharding.flat import is_a
from farflung.learner.model.sharding.local_shard import LocalShard, is_wrapper
from farflung.learner.model.tensors import ModelTensors
from farflung.numerics.state_dicts import unpack_tree
from farflung.numerics.values import named_dtype
from farflung.schema.errors import ModelMismatchError, UsageError
from farflung.schema.records import OptimizerSave
from farflung.schema.tensors import TensorSpec

Slot = tuple[int, str, str]
"""An optimizer's number, a parameter's name, and a key of its state."""

_OF_THIS_MACHINE = ("params", "param_names", "fused", "foreach", "capturable", schedule_free.MODE)
_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer", "ZeROOptimizer")


def unwrap_optimizer(optimizer: Any) -> Any:
    while any(is_a(optimizer, wrapper) for wrapper in _WRAPPERS):
        optimizer = optimizer.optimizer
    return optimizer


class Optimizers:
    """This rank's. An ignored parameter's state is the learner's own, like its values: not saved, restored or reset."""

    def __init__(self, given: Any, model: ModelTensors) -> None:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        self._model, self._given = model, [unwrap_optimizer(one) for one in listed or model.flattening.own_optimizers()]
        self._states = [_state_of(one, model) for one in self._given]
        self._waiting: dict[Slot, Any] = {}
        """Restored state of parameters that the script has yet to give to their optimizer, in staged unfreezing."""
        self._saved_masters: tuple[str, ...] = ()
        self._hooks: list[Any] = []
        self._held: set[int] | None = None
        self.all: list[Optimizer] = [state.optimizer for state in self._states]
        names = {id(place.tensor()): (name, place.tensor()) for name, place in reversed(model.places.items())}
        own = {id(place.tensor()): (name, place.tensor()) for name, place in reversed(model.own.items())}
        self._parameters: dict[tuple[int, str], Tensor] = {}
        self._ignored: dict[tuple[int, str], Tensor] = {}
        for number, state in enumerate(self._states):
            for key, tensor in state.trained().items():
                if key not in names and key not in own:
                    what = "a tensor" if tensor is None else f"a tensor of shape {list(tensor.shape)}"
                    raise ModelMismatchError(
                        f"{type(state.optimizer).__name__} trains {what} that is not a "
                        "parameter of the model, such as a master copy, which would undo every adopted fragment; "
                        "build it on the model's own parameters, after any wrapping"
                    )
                name, parameter = own.get(key) or names[key]
                (self._ignored if key in own else self._parameters)[number, name] = parameter
            if type(state) is OptimizerState and state.inner is state.optimizer:
                _refuse_hidden_copies(state.optimizer, set(own))
        self.fresh = self.empty
        """Whether the optimizers came without state, and so make their own when they first step."""

    def kinds(self, skipped: Sequence[TensorSpec]) -> list[tuple[int, str, str]]:
        """What trains each tensor. `skipped` are the run's tensors that are ignored here, but not in others' saves."""
        roles = {spec.name: spec.role for spec in skipped}
        # A frozen tensor that has since been unfrozen is taken to be new to the optimizer.
        more = [
            (number, name)
            for (number, name), parameter in self._ignored.items()
            if roles.get(name) == "trainable" or (name in roles and not parameter.requires_grad)
        ]
        return [
            (number, type(self._states[number].inner).__name__, name) for number, name in (*self._parameters, *more)
        ]

    def held(self) -> set[int]:
        """The `id` of every tensor that the optimizers train now. It is the same set until that changes."""
        self._follow_groups()
        if self._held is None:
            self._held = {key for state in self._states for key in state.trained()}
        return self._held

    def _follow_groups(self) -> None:
        """Take in the parameters that `add_param_group` has brought."""
        for number in [number for number, state in enumerate(self._states) if state.outdated]:
            self._model.reshard()
            state = self._states[number] = _state_of(self._given[number], self._model)
            trained, seen, self._held = state.trained(), set(), None
            for name, place in self._model.places.items():
                if (tensor := place.find()) is not None and id(tensor) in trained and id(tensor) not in seen:
                    seen.add(id(tensor))
                    self._parameters[number, name] = tensor
            for slot in [slot for slot in self._waiting if slot[0] == number and self._holds(slot)]:
                self._install(slot, self._waiting.pop(slot))
        while self._hooks and not self._waiting:
            self._hooks.pop().remove()

    def repoint(self, name: str, parameter: Tensor) -> None:
        """The script has put another parameter in the model under this name."""
        for number in range(len(self.all)):
            if (number, name) in self._parameters:
                self._parameters[number, name] = parameter

    @property
    def empty(self) -> bool:
        return not any(any(state.inner.state.values()) for state in self._states)

    @property
    def may_have_masters(self) -> bool:
        return any(state.may_have_masters for state in self._states)

    def masters(self, name: str) -> Iterator[Tensor]:
        """Copies of a parameter's weights, which must move when they do."""
        for number, state in enumerate(self._states):
            if (number, name) in self._parameters:
                yield from state.masters(self._parameters[number, name])

    def reset(self) -> None:
        for (number, _), parameter in self._parameters.items():
            self._states[number].reset(parameter, drop=self.fresh)
        self._waiting.clear()
        self._restart_counters(self._states)

    def _restart_counters(self, states: Iterable[OptimizerState]) -> None:
        for state in states:
            if state.schedule_free:
                schedule_free.restart_counters(state.inner)

    def hyperparameters(self) -> list[list[dict[str, Any]]]:
        return [[dict(_storable(group)) for group in optimizer.param_groups] for optimizer in self.all]

    def restore_hyperparameters(self, saved: Sequence[Sequence[Mapping[str, Any]]], staged: bool) -> None:
        """If unfreezing is `staged`, the save may have more groups, which the script will add again itself."""
        if len(saved) != len(self.all):
            return
        pairs = [(optimizer.param_groups, theirs) for optimizer, theirs in zip(self.all, saved, strict=True)]
        if all(len(ours) == len(theirs) or (staged and len(ours) < len(theirs)) for ours, theirs in pairs):
            for group, values in (pair for ours, theirs in pairs for pair in zip(ours, theirs, strict=False)):
                for key, value in _storable(values):
                    if isinstance(group.get(key), Tensor):
                        group[key].fill_(float(value))
                    else:
                        group[key] = value
        self._restart_counters(state for state in self._states if not any(state.inner.state.values()))

    def entries(self) -> dict[Slot, Any]:
        """All the state that this rank holds now."""
        self._follow_groups()
        found = {
            (number, name, key): value
            for (number, name), parameter in self._parameters.items()
            for key, value in self._states[number].of(parameter).items()
        }
        for tensor in (value for value in found.values() if isinstance(value, Tensor)):
            if tensor.layout != torch.strided:
                raise TypeError("a sparse tensor cannot be stored")
            if is_wrapper(LocalShard(tensor).local):
                raise TypeError(f"a {type(tensor).__name__} with no memory of its own cannot be stored")
        return found

    def master_keys(self) -> set[str]:
        return {key for (number, _), p in self._parameters.items() for key in self._states[number].master_keys(p)}

    def local_shard(self, slot: Slot) -> LocalShard:
        return LocalShard(self._states[slot[0]].of(self._parameters[slot[:2]])[slot[2]])

    def _holds(self, slot: Slot) -> bool:
        return slot[:2] in self._parameters and self._states[slot[0]].holds(self._parameters[slot[:2]])

    def blank(self, save: OptimizerSave) -> dict[Slot, Tensor]:
        """Tensors for this rank's part of a save to be read into."""
        return {
            slot: self._states[slot[0]].blank(parameter, slot[2], one.shape, named_dtype(one.dtype))
            for slot, one in zip(save.slots, save.as_held(), strict=True)
            if (parameter := self._owner(slot)) is not None
        }

    def _owner(self, slot: Slot) -> Tensor | None:
        """The parameter, if this rank holds that state or will. A sharding optimizer cannot say that in advance."""
        if slot[:2] in self._parameters:
            return self._parameters[slot[:2]] if self._holds(slot) else None
        state = self._states[slot[0]] if slot[0] < len(self._states) else None
        plain = type(state) is OptimizerState and state.inner is state.optimizer and isinstance(state.inner, Optimizer)
        return self._model.places[slot[1]].tensor() if plain and slot[1] in self._model.places else None

    def install(self, save: OptimizerSave, tensors: Mapping[Slot, Tensor]) -> None:
        self._saved_masters = save.master_keys
        extras = {(number, name, key): value for number, name, key, value in unpack_tree(save.extras)}
        for slot, value in (*tensors.items(), *extras.items()):
            if self._holds(slot):
                self._install(slot, value)
            elif self._owner(slot) is not None:
                self._waiting[slot] = value
        for number in {slot[0] for slot in self._waiting}:
            self._hooks.append(self.all[number].register_step_pre_hook(lambda *_: self._before_step()))

    def _before_step(self) -> None:
        """A hook must not remove itself while the optimizer is going through its hooks."""
        hooks, self._hooks = self._hooks, []
        self._follow_groups()
        self._hooks = hooks

    def _install(self, slot: Slot, value: Any) -> None:
        parameter = self._parameters[slot[:2]]
        if slot[2] in self._saved_masters and getattr(value, "shape", None) == parameter.shape:
            value.copy_(parameter.detach())  # the saved ones are of an older version
        self._states[slot[0]].install(parameter, slot[2], value)


def _state_of(optimizer: Any, model: ModelTensors) -> OptimizerState:
    if not hasattr(optimizer, "param_groups") or not hasattr(optimizer, "state"):
        raise UsageError(f"a {type(optimizer).__name__} is not an optimizer; pass one, or a list of them")
    flat = model.flattening.optimizer(optimizer)
    return FlatState(flat) if flat else OptimizerState(optimizer)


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


def _refuse_hidden_copies(optimizer: Optimizer, ignored: set[int]) -> None:
    """Master weights in `optimizer.state` are kept in step with the model. Anywhere else we cannot reach them."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    known = {id(parameter) for parameter in parameters}
    largest = sorted((p for p in parameters if id(p) not in ignored), key=lambda p: -p.numel())[:4]
    attributes = {name: value for name, value in vars(optimizer).items() if name != "state"}
    for parameter in largest:
        attributes |= {name: value for name, value in vars(parameter).items() if re.search("master|main_param", name)}
    for name, value in attributes.items():
        for tensor in _tensors_in(value, 3):
            if id(tensor) not in known and any(resembles(tensor, parameter, 0.01) for parameter in largest):
                raise ModelMismatchError(
                    f"{type(optimizer).__name__} keeps master weights in {name!r}, which would undo every adopted "
                    "fragment; use an optimizer that keeps them in its state, or fp32 parameters with autocast"
                )
