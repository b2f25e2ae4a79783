"""A model's tensors under the names of the unwrapped model, whatever wraps it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, nn

from farflung.learner.model.patterns import Ignored, ignore_argument
from farflung.learner.model.sharding.deepspeed import find_deepspeed
from farflung.learner.model.sharding.dtensors import is_distributed
from farflung.learner.model.sharding.flat import Flattening, is_a
from farflung.learner.model.sharding.fsdp1 import find_fsdp1
from farflung.learner.model.sharding.local_shard import LocalShard, is_wrapper, whole_shape
from farflung.learner.model.sharding.topology import fsdp2_parameter_groups
from farflung.numerics.values import dtype_name
from farflung.schema.errors import ModelMismatchError, UsageError
from farflung.schema.tensors import Role, TensorSpec

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_REFUSED = {
    "tensor_model_parallel": "is split by Megatron's tensor parallelism; use PyTorch's, which is built on DTensor",
    "_st_info": "is tensor-parallel under DDP, which hides its shards; use fully_shard for the data-parallel dimension",
}


def stages(model: object) -> list[nn.Module]:
    """A rank may hold several stages of a pipeline, as modules or as `PipelineStage`s."""
    listed: list[Any] = [getattr(one, "submod", one) for one in (model if isinstance(model, list | tuple) else [model])]
    if not listed or not all(isinstance(one, nn.Module) for one in listed):
        raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    return listed


def _flattening(roots: Sequence[nn.Module], optimizers: object) -> Flattening:
    modules = [module for root in roots for module in root.modules()]
    return find_fsdp1(modules) or find_deepspeed(modules, optimizers) or Flattening()


def _inner(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) or is_a(module, "DeepSpeedEngine"):
        return module._modules["module"]
    return next((module._modules[name] for name in _WRAPPED if name in module._modules), None)


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := _inner(module)) is not None:
        module = inner
    return module


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    module = unwrap(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


@dataclass(frozen=True)
class Place:
    """Looked up on every use, since a module may replace its buffers, and FSDP2 its parameters."""

    module: nn.Module
    attribute: str
    flattening: Flattening

    def find(self) -> Tensor | None:
        found = self.flattening.find(self.module, self.attribute)
        return self.module._buffers.get(self.attribute) if found is None else found

    def tensor(self) -> Tensor:
        tensor = self.find()
        assert tensor is not None
        return tensor

    def local_shard(self) -> LocalShard:
        return LocalShard(self.tensor(), real=True)


class ModelTensors:
    """`specs` and `places` hold the tensors that are exchanged, and `own` those that `ignore=` matches."""

    def __init__(self, model: object, ignore: object = None, optimizers: object = None) -> None:
        self.roots, self.ignored = stages(model), Ignored(ignore)
        self.flattening = _flattening(self.roots, optimizers)
        modules = (module for root in self.roots for module in root.modules())
        self._sharded = [(module, group) for module in modules for group in fsdp2_parameter_groups(module)]
        self.revision = 0
        """Rises whenever the model's structure has been found to be a new one."""
        self.own: dict[str, Place] = {}
        tied: dict[Hashable, dict[str, Place]] = {}
        seen: set[str] = set()
        for name, place, tensor in self.present():
            if name in seen:
                raise ModelMismatchError(f"two stages have a tensor {name!r}; let each keep the whole model's names")
            seen.add(name)
            if name in self.ignored:
                self.own[name] = place
            else:
                _check_usable(name, tensor)
                tied.setdefault(identity(tensor), {})[name] = place
        for name, place in self.own.items():
            if others := list(tied.get(identity(place.tensor()), ())):
                raise UsageError(
                    f"ignore= matches {name!r} but not {others[0]!r}, and they are one tied tensor; "
                    "let it match all of a tensor's names, or none"
                )
        self.specs = [_spec(places) for places in tied.values()]
        self.places = {name: place for places in tied.values() for name, place in places.items()}

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each with the prefix of its tensors' names."""
        return (found for root in self.roots for found in _walk(root))

    def parameters(self, names: Iterable[str]) -> list[Tensor]:
        """As they are now. Without flattening, the loops run in C."""
        places = list(map(self.places.__getitem__, names))
        if type(self.flattening) is not Flattening:
            return [place.tensor() for place in places]
        return list(map(getitem, map(attrgetter("module._parameters"), places), map(attrgetter("attribute"), places)))

    def present(self) -> Iterator[tuple[str, Place, Tensor]]:
        """The parameters and persistent buffers that the model has now."""
        self.reshard()
        for prefix, module in self.modules():
            for attribute, parameter in self.flattening.parameters(module):
                if parameter is not None:
                    yield prefix + attribute, Place(module, attribute, self.flattening), parameter
            for attribute, buffer in module._buffers.items():
                if buffer is not None and attribute not in module._non_persistent_buffers_set:
                    yield prefix + attribute, Place(module, attribute, self.flattening), buffer

    def reshard(self) -> None:
        """After a forward pass with no backward one, FSDP2 leaves gathered copies in the place of its shards."""
        for module, group in self._sharded:
            if not group.is_sharded:
                module.reshard()  # type: ignore[operator]


def _check_usable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ModelMismatchError(f"tensor {name!r} has no values yet; initialise the model before joining")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ModelMismatchError(f"tensor {name!r} is sparse or quantised; make it dense, or a non-persistent buffer")
    if refused := next((why for mark, why in _REFUSED.items() if getattr(tensor, mark, False)), None):
        raise ModelMismatchError(f"tensor {name!r} {refused}")
    try:
        shard = LocalShard(tensor)
        local = shard.local if not is_distributed(tensor) or shard.region else tensor
    except ModelMismatchError as error:
        raise ModelMismatchError(f"tensor {name!r} {error}") from None
    if is_wrapper(local):
        raise ModelMismatchError(
            f"tensor {name!r} is a {type(local).__name__} with no memory of its own, so its values cannot be exchanged "
            f"exactly; make it a plain tensor, or pass {ignore_argument([name])} to keep it out of the run"
        )


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors. One without an address of its own is tied to itself alone."""
    if nn.parameter.is_lazy(tensor) or is_distributed(tensor) or tensor.numel() == 0 or is_wrapper(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _spec(places: dict[str, Place]) -> TensorSpec:
    (name, first), *others = places.items()
    tensor, dtype = first.tensor(), first.local_shard().local.dtype
    role: Role
    if any(place.tensor().requires_grad and isinstance(place.tensor(), nn.Parameter) for place in places.values()):
        role, dtype = "trainable", torch.float32
    elif isinstance(tensor, nn.Parameter):
        role = "frozen"
    elif dtype.is_floating_point:
        role, dtype = "floating buffer", torch.float64 if dtype == torch.float64 else torch.float32
    else:
        role = "exact buffer"
    return TensorSpec(
        name=name,
        shape=(*tensor.shape, 2) if tensor.is_complex() else tuple(whole_shape(tensor)),
        dtype=dtype_name(dtype),
        role=role,
        aliases=tuple(alias for alias, _ in others),
        embedding=any(isinstance(place.module, nn.Embedding | nn.EmbeddingBag) for place in places.values()),
    )
