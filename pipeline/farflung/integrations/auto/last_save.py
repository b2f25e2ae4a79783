"""A script that saves its model and ends has saved this learner's own weights. So that save is made again."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

log = logging.getLogger(__name__)


def _address(tensor: Any) -> int:
    return int(getattr(tensor, "_local_tensor", tensor).data_ptr())


class LastSaves:
    """The calls since the last step. A `state_dict()` shares its memory with the model, and so follows it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._calls: list[tuple[str, Callable[[], object]]] = []
        self._copies: list[str] = []

    def note(self, save: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        content, where, *_ = (*args, *kwargs.values())
        path = where if isinstance(where, str | os.PathLike) else getattr(where, "name", None)
        if not isinstance(path, str | os.PathLike):
            return
        leaves = (
            leaf for one in tree_leaves(content) for leaf in (one.parameters() if isinstance(one, nn.Module) else [one])
        )
        saved = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        trained, file = [p for p in self._model.parameters() if p.requires_grad], os.path.abspath(path)
        if set(map(_address, saved)) & set(map(_address, trained)):
            others = dict(list(kwargs.items())[max(0, 2 - len(args)) :])
            self._calls.append((file, lambda: save(content, file, *args[2:], **others)))
        elif {one.shape for one in trained} <= {one.shape for one in saved}:
            self._copies.append(file)

    def forget(self) -> None:
        self._calls, self._copies = [], []

    def repeat(self) -> None:
        """Once the model holds the run's weights."""
        for file, save in self._calls:
            if os.path.exists(file):
                save()
                log.info("%s has been saved again, with the run's weights", file)
            else:
                self._copies.append(file)
        for file in self._copies:
            log.warning(
                "what went to %s was saved before the last merge; `farflung export` gives the run's weights", file
            )
        self.forget()
