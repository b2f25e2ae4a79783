"""Sparse top-k, as SparseLoCo sends it. It is a candidate that the study measures, and no run can choose it."""

import torch
from torch import Tensor

from farflung.numerics.codecs import Planes
from farflung.numerics.codecs.integers import Integers
from farflung.schema.layout import BLOCK

WINDOW = 4096


class TopK(Integers):
    """The largest `share` of each window's values, as their signs and the mean of their sizes."""

    feedback = 0.5

    def __init__(self, share: float) -> None:
        super().__init__(2)
        self._share = share

    def encode(self, values: Tensor, scratch: Tensor) -> Planes:
        sent = torch.zeros_like(values)
        self._means = torch.empty(len(values) // BLOCK, 1)
        for window, kept, means in zip(
            values.split(WINDOW), sent.split(WINDOW), self._means.split(WINDOW // BLOCK), strict=True
        ):
            sizes, places = window.abs().topk(max(1, round(self._share * len(window))))
            means.fill_(mean := float(sizes.mean().bfloat16()))
            kept[places] = window[places].sign() * mean
        values.sub_(sent)
        return super().encode(sent, scratch)

    def _scales(self, rows: Tensor, scratch: Tensor) -> Tensor:
        return self._means
