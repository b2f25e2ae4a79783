"""What quantisation missed of a contribution, kept to go out with the next."""

import torch
from torch import Tensor

from farflung.core.layout import BLOCK
from farflung.numerics.codecs import CODECS
from farflung.numerics.memory import zeros

_CODEC = CODECS["int8"]


class Feedback:
    """Takes a byte a value, which is ample for an error that is itself a tenth of the change."""

    def __init__(self, numel: int) -> None:
        self._planes = [zeros(size, torch.uint8).numpy().data for size in _CODEC.sizes(numel)]

    def _chunk(self, span: slice) -> list[memoryview]:
        blocks = zip(self._planes, _CODEC.sizes(BLOCK), strict=True)
        return [plane[span.start // BLOCK * size : span.stop // BLOCK * size] for plane, size in blocks]

    def keep(self, span: slice, error: Tensor, scratch: Tensor) -> None:
        """One chunk's, using `error` up."""
        for place, plane in zip(self._chunk(span), _CODEC.encode(error, scratch), strict=True):
            place[:] = plane

    def add_to(self, span: slice, change: Tensor, scratch: Tensor) -> None:
        _CODEC.add([([bytes(place) for place in self._chunk(span)], None)], change, scratch)
