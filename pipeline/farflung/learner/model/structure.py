"""Noticing that a model no longer has the tensors that it joined with."""

import logging
from collections.abc import Hashable

from torch import Tensor, nn

from farflung.learner.model.optimizers import Optimizers
from farflung.learner.model.outline import Extent, Outline
from farflung.learner.model.sharding.dtensors import is_distributed
from farflung.learner.model.sharding.local_shard import is_wrapper
from farflung.learner.model.tensors import ModelTensors, Place, identity
from farflung.learner.model.unreduced import UNREDUCED, has_unreduced

log = logging.getLogger(__name__)

UNFROZEN = "was unfrozen"
OPTIMIZED = "was frozen, and has been added to an optimizer"


def _kind(tensor: Tensor) -> str:
    """What a tensor must remain. Its device and floating-point precision may change."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "tensor without values"
    if is_distributed(tensor):
        form = "distributed"
    elif is_wrapper(tensor):
        return f"{type(tensor).__name__} with no memory of its own"
    else:
        form = "plain"
    numbers = "floating-point" if tensor.is_floating_point() else "complex" if tensor.is_complex() else tensor.dtype
    return f"{form} {numbers} {'parameter' if isinstance(tensor, nn.Parameter) else 'buffer'}"


class Structure:
    def __init__(self, model: ModelTensors, optimizers: Optimizers) -> None:
        self._model, self._optimizers = model, optimizers
        self._specs = {name: spec for spec in model.specs for name in (spec.name, *spec.aliases)}
        model.reshard()
        self._tensors = {name: place.tensor() for name, place in model.places.items()}
        self._forms = {name: (_kind(tensor), tensor.shape) for name, tensor in self._tensors.items()}
        held = optimizers.held()
        self._optimized = {name for name, tensor in self._tensors.items() if id(tensor) in held}
        self._warned = False
        self._sound: tuple[Outline, set[int]] | None = None
        """The model and what its optimizers held, when nothing was last found to have changed."""

    def changes(self, extent: Extent = "all") -> dict[str, str]:
        """What has happened to each tensor that the run can no longer follow. Harmless replacements are followed."""
        model, held = self._model, self._optimizers.held()
        model.reshard()
        if self._sound and self._sound[1] is held and self._sound[0].holds(extent):
            return {}
        found = {name: (place, tensor) for name, place, tensor in model.present() if name not in model.ignored}
        changes = {name: "was removed" for name in self._specs if name not in found}
        # Ties are unchanged if the tensors of now and those of then, each known by its first name, pair off.
        first_names: dict[Hashable, str] = {}
        origins: dict[str, str] = {}
        for name, (place, tensor) in found.items():
            first = first_names.setdefault(identity(tensor), name)
            if name not in self._specs:
                changes[name] = "was added"
            elif first in self._specs and self._specs[first] is not self._specs[name]:
                changes |= {name: f"was tied to {first!r}", first: f"was tied to {name!r}"}
            elif origins.setdefault(self._specs[name].name, first) != first:
                changes[name] = f"was untied from {origins[self._specs[name].name]!r}"
            elif change := self._change(name, place, tensor, held):
                changes[name] = change
        if not changes:
            for name, (place, tensor) in found.items():
                if tensor is not self._tensors[name]:
                    self._optimizers.repoint(name, tensor)
                model.places[name], self._tensors[name] = place, tensor
            modules = [module for root in model.roots for module in root.modules()]
            self._sound = Outline(modules, model.flattening), held
            model.revision += 1
            if not self._warned and has_unreduced(modules):
                self._warned = True
                log.warning(UNREDUCED)
        return changes

    def names_of(self, name: str) -> tuple[str, ...]:
        """All the names that this tensor had at `join`."""
        spec = self._specs.get(name)
        return (spec.name, *spec.aliases) if spec else (name,)

    def _change(self, name: str, place: Place, tensor: Tensor, held: set[int]) -> str | None:
        (kind, shape), role, before = self._forms[name], self._specs[name].role, self._tensors[name]
        if _kind(tensor) != kind:
            return f"was turned from a {kind} into a {_kind(tensor)}"
        if tensor.shape != shape:
            return f"was resized from {list(shape)} to {list(tensor.shape)}"
        if role == "frozen" and tensor.requires_grad:
            return UNFROZEN
        if role == "frozen" and id(tensor) in held and name not in self._optimized:
            return OPTIMIZED
        if role == "trainable" and tensor is not before:
            if place.module is not self._model.places[name].module:
                return "was replaced, along with its module"
            if id(before) in held and id(tensor) not in held:
                return "was replaced, and the optimizer still holds the old one"
        return None
