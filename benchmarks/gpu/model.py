"""A GPT of any size, and its training step."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 64


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    vocabulary: int
    context: int

    @property
    def parameters(self) -> int:
        """Leaving out the norms."""
        return self.width * (12 * self.width * self.layers + self.vocabulary + self.context)


class Block(nn.Module):
    """Unlike the recipes' block it takes no mask, so that a GPU can use flash attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.Sequential(*(Block(shape.width) for _ in range(shape.layers)), nn.LayerNorm(shape.width))
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss on windows of one token more than the context."""
        with torch.autocast(windows.device.type, torch.bfloat16, enabled=windows.is_cuda):
            x = self.blocks(self.embedding(windows[:, :-1]) + self.positions.weight)
            logits = functional.linear(x, self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


class Training:
    """A model, from the same first weights every time, and its optimizer."""

    def __init__(self, shape: Shape, device: str, dtype: torch.dtype = torch.float32) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self.model = GPT(shape).to(dtype)
        self._peak_rate = min(3e-3, 0.5 / shape.width)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.99), fused=True)

    def step(self, windows: Tensor, progress: float = 0.5) -> Tensor:
        """The rate warms up, and then falls in a line. Nothing here waits for the device."""
        self.optimizer.param_groups[0]["lr"] = self._peak_rate * min(0.05 + 20 * progress, 1.05 - progress)
        loss = self.model(windows)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
