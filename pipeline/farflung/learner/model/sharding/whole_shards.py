"""The shards that a rank both holds and works on, whole. Most are such, so they are copied all at once."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor

from farflung.schema.errors import ModelMismatchError


class WholeShards:
    """Each shard lies packed at its start in a flat vector. The few vectors are reused, so their views are kept."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._spans: list[slice] = []
        self._forms: list[object] = []
        self._groups: list[list[int]] = []
        """The shards of one dtype and device, which a GPU takes in a few launches."""
        self._places: dict[int, list[Tensor]] = {}

    def add(self, name: str, span: slice) -> None:
        self.names.append(name)
        self._spans.append(span)

    def _group(self, shards: list[Tensor]) -> None:
        groups: dict[object, list[int]] = defaultdict(list)
        for number, (name, shard, span) in enumerate(zip(self.names, shards, self._spans, strict=True)):
            if shard.numel() != span.stop - span.start:
                raise ModelMismatchError(
                    f"tensor {name!r} was resized after join; make the change before, in a new run"
                )
            groups[shard.dtype, shard.device].append(number)
        self._groups, self._places = list(groups.values()), {}

    def _alike(self, shards: list[Tensor], flat: Tensor) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
        forms: list[object] = [list(map(attrgetter(name), shards)) for name in ("shape", "dtype", "is_cpu")]
        if forms != self._forms:
            self._group(shards)
            self._forms = forms
        if flat.data_ptr() not in self._places:
            self._places = dict(list(self._places.items())[-1:])  # so that no vector is kept alive for long
            self._places[flat.data_ptr()] = [
                flat[span].view(one.shape) for span, one in zip(self._spans, shards, strict=True)
            ]
        places = self._places[flat.data_ptr()]
        return ((list(map(shards.__getitem__, group)), list(map(places.__getitem__, group))) for group in self._groups)

    def read(self, shards: list[Tensor], flat: Tensor) -> None:
        for alike, places in self._alike(shards, flat):
            torch._foreach_copy_(places, alike)

    def write(self, shards: list[Tensor], flat: Tensor, keep: float) -> None:
        """As `LocalShard.put`."""
        for alike, places in self._alike(shards, flat):
            if not keep:
                torch._foreach_copy_(alike, places)
            elif (alike[0].dtype, alike[0].device) == (flat.dtype, flat.device):
                torch._foreach_lerp_(alike, places, 1 - keep)
            else:
                for shard, place in zip(alike, places, strict=True):
                    shard.copy_(shard.float().lerp_(place.to(shard.device), 1 - keep))
