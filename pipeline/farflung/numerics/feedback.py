"""What quantisation missed of a contribution, kept to go out with the next."""

import torch
from torch import Tensor

from farflung.numerics.codecs import CODECS
from farflung.numerics.memory import zeros
from farflung.schema.layout import BLOCK

_CODEC = CODECS["int8"]


class Feedback:
    """Takes a byte a value, which is ample for an error that is itself a tenth of the pseudo-gradient."""

    def __init__(self, numel: int) -> None:
        self._planes = [zeros(size, torch.uint8).numpy().data for size in _CODEC.sizes(numel)]

    def _chunk(self, span: slice) -> list[memoryview]:
        blocks = zip(self._planes, _CODEC.sizes(BLOCK), strict=True)
        return [plane[span.start // BLOCK * size : span.stop // BLOCK * size] for plane, size in blocks]

    def keep(self, span: slice, error: Tensor, scratch: Tensor) -> None:
        """One chunk's, using `error` up."""
        for place, plane in zip(self._chunk(span), _CODEC.encode(error, scratch), strict=True):
            place[:] = plane

    def add_to(self, span: slice, delta: Tensor, scratch: Tensor, sign: int = 1) -> None:
        _CODEC.add([([bytes(place) for place in self._chunk(span)], None)], delta, scratch, sign)
