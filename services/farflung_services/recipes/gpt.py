"""A byte-level GPT, small enough to learn something in seconds on one core."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from farflung_services.recipes.blocks import Block, initialise, mlp
from farflung_services.recipes.corpus import load_corpus
from farflung_services.recipes.recipe import Batch, Recipe, device_of, evaluating

BYTE_VALUES = 256
CONTEXT = 64
EVALUATED_BYTES = 1 << 15
SAMPLE_BYTES = 320
TEMPERATURE = 0.8


class GPT(nn.Module):
    recency: Tensor

    def __init__(
        self, width: int = 64, layers: int = 2, heads: int = 4, feed: Callable[[int], nn.Module] = mlp
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        self.blocks = nn.ModuleList(Block(width, heads, feed) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTE_VALUES, bias=False)
        self.head.weight = self.embedding.weight
        initialise(self)
        # A causal mask with a penalty for distance (ALiBi). Learned positions would take most of a short run to learn.
        distance = torch.arange(CONTEXT).view(-1, 1) - torch.arange(CONTEXT)
        slopes = 2.0 ** (1 - 1.5 * torch.arange(heads).view(1, -1, 1, 1))
        self.register_buffer("recency", (-slopes * distance).masked_fill(distance < 0, -torch.inf), persistent=False)

    def forward(self, text: Tensor) -> Tensor:
        x, length = self.embedding(text), text.shape[1]
        for block in self.blocks:
            x = block(x, self.recency[..., :length, :length])
        logits: Tensor = self.head(self.norm(x))
        return logits


class GPTRecipe(Recipe):
    width = 64
    rows = 8
    context = CONTEXT
    learning_rate = 5e-3

    def __init__(self, data: Path | None = None) -> None:
        self.corpus = load_corpus(data)
        self.tokens_per_step = self.rows * self.context

    def _model(self) -> nn.Module:
        return GPT(self.width)

    def _draw(self, generator: torch.Generator) -> Batch:
        windows = self.corpus.training.unfold(0, self.context + 1, 1)
        return _shifted(windows[torch.randint(len(windows), (self.rows,), generator=generator)])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return _surprise(model, batch)

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        windows = self.corpus.held_out.unfold(0, self.context + 1, self.context)
        windows = windows[:: -(-len(windows) * self.context // EVALUATED_BYTES)]
        with evaluating(model):
            total = sum(_surprise(model, _shifted(rows)).item() * len(rows) for rows in windows.split(32))
        return {"loss": total / len(windows)}

    def sample(self, model: nn.Module) -> str:
        generator, text = torch.Generator().manual_seed(0), self.corpus.held_out[: self.context].tolist()
        with evaluating(model):
            for _ in range(SAMPLE_BYTES):
                logits = model(torch.tensor([text[-self.context :]], device=device_of(model)))[0, -1].float().cpu()
                odds = (logits / TEMPERATURE).softmax(dim=0).nan_to_num(1.0)
                text.append(int(torch.multinomial(odds, 1, generator=generator)))
        made = bytes(text[self.context :]).decode(errors="ignore").expandtabs(4)
        return "".join(character for character in made if character.isprintable() or character == "\n")


def _shifted(windows: Tensor) -> Batch:
    return windows[:, :-1].long(), windows[:, 1:].long()


def _surprise(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = (part.to(device_of(model)) for part in batch)
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
