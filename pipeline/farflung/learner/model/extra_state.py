"""What modules add to their `state_dict()` through `get_extra_state`. It is saved and exported, but never merged."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from farflung.learner.model.patterns import ignore_argument
from farflung.learner.model.tensors import ModelTensors
from farflung.numerics.state_dicts import pack_tree, unpack_tree
from farflung.schema.errors import ModelMismatchError

log = logging.getLogger(__name__)

MAX_BYTES = 8 << 20


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method, None) not in (None, getattr(nn.Module, method))


class ExtraState:
    """This rank's, by its key in the `state_dict()`."""

    def __init__(self, model: ModelTensors) -> None:
        self._model = model
        self._modules: dict[str, nn.Module] = {}
        self._revision = -1
        self._warned: set[str] = set()

    def modules(self) -> dict[str, nn.Module]:
        if self._revision != self._model.revision:
            found = {
                f"{at}_extra_state": one for at, one in self._model.modules() if _overrides(one, "get_extra_state")
            }
            self._modules = {name: one for name, one in found.items() if name not in self._model.ignored}
            self._revision = self._model.revision
        return self._modules

    def pack(self, strict: bool) -> dict[str, bytes]:
        """What cannot be stored is refused if `strict`, and else left out with a warning."""
        packed, room = {}, MAX_BYTES
        for name, module in self.modules().items():
            try:
                data = pack_tree(module.get_extra_state())
                if len(data) > room:
                    raise ValueError(f"the model's extra state is over {MAX_BYTES >> 20} MiB")
                packed[name], room = data, room - len(data)
            except Exception as error:
                message = (
                    f"{name!r} cannot be saved or exported: {error}; let get_extra_state() return a few numbers, "
                    f"text, tensors and containers of them, or join with {ignore_argument([name])}"
                )
                if strict:
                    raise ModelMismatchError(message) from error
                if name not in self._warned:
                    self._warned.add(name)
                    log.warning("%s", message)
        return packed

    def restore(self, packed: Mapping[str, bytes]) -> None:
        for name, module in self.modules().items():
            if name in packed and _overrides(module, "set_extra_state"):
                value: Any = unpack_tree(packed[name])
                try:
                    module.set_extra_state(value)
                except Exception as error:
                    raise ModelMismatchError(
                        f"the run's {name!r} does not fit this model ({error!r}); "
                        f"build the run's model, or join with {ignore_argument([name])}"
                    ) from error
