"""A small vision transformer. It counts one token an image."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from farflung_services.recipes.blocks import Block, initialise
from farflung_services.recipes.images import SIDE, load_images
from farflung_services.recipes.recipe import Batch, Recipe, device_of, evaluating

PATCH = 7
EVALUATED_IMAGES = 10_000
SAMPLE_IMAGES = 8


class ViT(nn.Module):
    def __init__(self, channels: int, classes: int, width: int = 64, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.patches = nn.Linear(channels * PATCH**2, width)
        self.positions = nn.Parameter(torch.empty((SIDE // PATCH) ** 2, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)
        initialise(self)

    def forward(self, pixels: Tensor) -> Tensor:
        grid = (pixels / 127.5 - 1).unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
        x = self.patches(grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)) + self.positions
        logits: Tensor = self.head(self.norm(self.blocks(x)).mean(dim=1))
        return logits


class ViTRecipe(Recipe):
    width = 64
    rows = 16
    learning_rate = 1.5e-3

    def __init__(self, data: Path | None = None) -> None:
        self.images = load_images(data)
        self.tokens_per_step = self.rows

    def _model(self) -> nn.Module:
        return ViT(self.images.training.pixels.shape[1], len(self.images.classes), self.width)

    def _draw(self, generator: torch.Generator) -> Batch:
        training = self.images.training
        chosen = torch.randint(len(training.labels), (self.rows,), generator=generator)
        return training.pixels[chosen], training.labels[chosen]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        pixels, labels = (part.to(device_of(model)) for part in batch)
        return functional.cross_entropy(model(pixels), labels)

    def _predict(self, model: nn.Module, count: int) -> Batch:
        """Logits and labels of at most `count` held-out images, from all over the set."""
        held_out = self.images.held_out
        stride = -(-len(held_out.labels) // count)
        with evaluating(model):
            logits = [model(rows.to(device_of(model))).float().cpu() for rows in held_out.pixels[::stride].split(100)]
        return torch.cat(logits), held_out.labels[::stride]

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        logits, labels = self._predict(model, EVALUATED_IMAGES)
        accuracy = (logits.argmax(dim=1) == labels).double().mean()
        return {"loss": functional.cross_entropy(logits, labels).item(), "accuracy": accuracy.item()}

    def sample(self, model: nn.Module) -> str:
        logits, labels = self._predict(model, SAMPLE_IMAGES)
        names, guesses = self.images.classes, logits.argmax(dim=1)
        pairs = zip(labels.tolist(), guesses.tolist(), strict=True)
        return "\n".join(f"{names[label]!r} is taken for {names[guess]!r}" for label, guess in pairs)
