"""A model's tensors under the names of the unwrapped model, whatever wraps it."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from farflung.core.errors import ModelMismatchError, UsageError
from farflung.core.layout import Role, TensorSpec
from farflung.learner.slabs import Slab, is_distributed
from farflung.numerics.values import dtype_name

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def is_a(thing: object, class_name: str) -> bool:
    """By name, so that nothing has to be imported to tell."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)


def _inner(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return module.module  # type: ignore[no-any-return]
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

    def tensor(self) -> Tensor:
        found = self.module._parameters.get(self.attribute)
        tensor = self.module._buffers[self.attribute] if found is None else found
        assert tensor is not None
        return tensor

    def slab(self) -> Slab:
        return Slab(self.tensor(), real=True)


class ModelTensors:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        if any(is_a(module, "FullyShardedDataParallel") for module in model.modules()):
            raise ModelMismatchError("FullyShardedDataParallel flattens the parameters; use FSDP2's fully_shard")
        self._sharded_modules = [module for module in model.modules() if is_a(module, "FSDPModule")]
        self.reshard()
        tied: dict[Hashable, dict[str, Place]] = {}
        for prefix, module in _walk(model):
            buffers = {k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set}
            for attribute, tensor in (module._parameters | buffers).items():
                if tensor is not None:
                    _check_usable(prefix + attribute, tensor)
                    tied.setdefault(_identity(tensor), {})[prefix + attribute] = Place(module, attribute)
        self.specs = [_spec(places) for places in tied.values()]
        self.places = {name: place for places in tied.values() for name, place in places.items()}

    def reshard(self) -> None:
        """After a forward pass with no backward one, FSDP2 leaves gathered copies in the place of its shards."""
        for module in self._sharded_modules:
            module.reshard()  # type: ignore[operator]


def _check_usable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ModelMismatchError(f"tensor {name!r} has no values yet; initialise the model before joining")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ModelMismatchError(f"tensor {name!r} is sparse or quantised; make it dense, or a non-persistent buffer")
    try:
        Slab(tensor)
    except ModelMismatchError as error:
        raise ModelMismatchError(f"tensor {name!r} {error}") from None


def _identity(tensor: Tensor) -> Hashable:
    if is_distributed(tensor) or tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _spec(places: dict[str, Place]) -> TensorSpec:
    (name, first), *others = places.items()
    tensor, dtype = first.tensor(), first.slab().local.dtype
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
        shape=(*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape),
        dtype=dtype_name(dtype),
        role=role,
        aliases=tuple(alias for alias, _ in others),
        embedding=any(isinstance(place.module, nn.Embedding | nn.EmbeddingBag) for place in places.values()),
    )
