"""A quick test of whether anything has happened to a model's structure. Every loop over its tensors runs in C."""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, Literal

import torch
from torch import Tensor, nn

from farflung.learner.model.sharding.flat import Flattening

PART = 1024
"""Modules, and as many tensors. A step looks at no more, since each takes over a microsecond."""
Extent = Literal["part", "all", "rest"]
"""The last is all the parts that have had no look since it was last asked for."""
_FORM = attrgetter("shape", "dtype", "requires_grad")


def _tables(modules: Sequence[nn.Module], flattening: Flattening) -> Iterator[Any]:
    yield map(attrgetter("_modules"), modules)
    yield map(attrgetter("_buffers"), modules)
    if type(flattening) is Flattening:
        yield map(attrgetter("_parameters"), modules)
    else:
        yield (dict(flattening.parameters(module)) for module in modules)


def _contents(modules: Sequence[nn.Module], flattening: Flattening) -> tuple[list[object], list[object]]:
    """The names in these modules, and what they stand for."""
    tables = list(filter(None, chain.from_iterable(_tables(modules, flattening))))
    unsaved = chain.from_iterable(filter(None, map(attrgetter("_non_persistent_buffers_set"), modules)))
    names = [*map(len, tables), *chain.from_iterable(map(methodcaller("keys"), tables)), *unsaved]
    return names, list(chain.from_iterable(map(methodcaller("values"), tables)))


class _Part:
    """It keeps all that it has seen alive, so that no other object can take the same `id`."""

    def __init__(self, modules: Sequence[nn.Module], tensors: Sequence[Tensor], flattening: Flattening) -> None:
        self._modules, self._tensors, self._flattening = modules, tensors, flattening
        self._addressed = [
            one for one in tensors if type(one) in (Tensor, nn.Parameter) and one.layout is torch.strided
        ]
        self._members, self._seen = _contents(modules, flattening)[1], self._look()

    def _look(self) -> tuple[list[Any], ...]:
        names, members = _contents(self._modules, self._flattening)
        forms = list(chain.from_iterable(map(_FORM, self._tensors)))
        return names, list(map(id, members)), forms, list(map(Tensor.data_ptr, self._addressed))

    def holds(self) -> bool:
        return self._look() == self._seen


class Outline:
    """Of a very large model, a look takes one part, each in turn."""

    def __init__(self, modules: Sequence[nn.Module], flattening: Flattening) -> None:
        members = _contents(modules, flattening)[1]
        tensors = [one for one in members if isinstance(one, Tensor) and not nn.parameter.is_lazy(one)]
        spans = [slice(first, first + PART) for first in range(0, max(len(modules), len(tensors)), PART)]
        self._parts = [_Part(modules[span], tensors[span], flattening) for span in spans]
        self._turn = self._looked = 0

    def holds(self, extent: Extent) -> bool:
        count = len(self._parts)
        wanted = {"part": 1, "all": count, "rest": max(1, count - self._looked)}[extent]
        first, self._turn = self._turn, self._turn + wanted
        self._looked = 0 if extent == "rest" else self._looked + wanted
        return all(self._parts[turn % count].holds() for turn in range(first, self._turn))
