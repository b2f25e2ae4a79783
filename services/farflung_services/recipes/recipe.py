"""What a reference learner needs to know of a model and its data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import xxhash
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]
"""Inputs and targets, on the CPU."""

WARM_UP = 0.03
FIRST_FACTOR = 0.1
LAST_FACTOR = 0.05


class Batches:
    """Endless random batches. Each follows from the seed and its number, so those two are the whole state."""

    def __init__(self, draw: Callable[[torch.Generator], Batch], seed: int) -> None:
        self._draw, self._seed, self._drawn = draw, seed, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._drawn += 1
        # Hashed, since nearby seeds must not give one stream at an offset.
        seed = xxhash.xxh3_64_intdigest(f"{self._seed}/{self._drawn}".encode())
        return self._draw(torch.Generator().manual_seed(seed))

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "drawn": self._drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._drawn = state["seed"], state["drawn"]


class Recipe(ABC):
    tokens_per_step: int
    learning_rate: float

    def build_model(self, seed: int = 0) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self._model()

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        groups = [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=self.learning_rate, betas=(0.9, 0.99), fused=True)

    def schedule(self, progress: float, warm_up: float = WARM_UP) -> float:
        """The learning rate's factor: a short warm-up, then cosine decay. It is never zero."""
        if progress < warm_up:
            return FIRST_FACTOR + (1 - FIRST_FACTOR) * max(0.0, progress) / warm_up
        decayed = min(1.0, (progress - warm_up) / (1 - warm_up))
        return LAST_FACTOR + (1 - LAST_FACTOR) * (1 + math.cos(math.pi * decayed)) / 2

    def batches(self, seed: int) -> Batches:
        return Batches(self._draw, seed)

    def tokens(self, batch: Batch) -> int:
        return batch[1].numel()

    @abstractmethod
    def _model(self) -> nn.Module: ...

    @abstractmethod
    def _draw(self, generator: torch.Generator) -> Batch:
        """One training batch."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor: ...

    @abstractmethod
    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Figures on fixed held-out data, "loss" among them."""

    @abstractmethod
    def sample(self, model: nn.Module) -> str:
        """Something that the model makes, safe to print."""


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
