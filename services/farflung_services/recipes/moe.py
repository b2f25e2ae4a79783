"""The GPT with a mixture of experts in place of each feed-forward layer."""

import torch
from torch import Tensor, nn

from farflung_services.recipes.gpt import GPT, GPTRecipe
from farflung_services.recipes.recipe import Batch

EXPERTS = 4
CHOSEN = 2
BALANCE = 0.01


class Experts(nn.Module):
    """Routes each token to two of four experts, which together cost what the dense layer does."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 4 * width // CHOSEN
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.up = nn.Linear(width, EXPERTS * hidden, bias=False)
        self.down = nn.Linear(EXPERTS * hidden, width, bias=False)
        self.imbalance = torch.ones(())
        """Of the last batch: 1 when the experts share it evenly, and more the less they do."""

    def forward(self, x: Tensor) -> Tensor:
        odds = self.router(x).softmax(dim=-1)
        chosen = torch.zeros_like(odds).scatter(-1, odds.topk(CHOSEN).indices, 1.0)
        self.imbalance = EXPERTS / CHOSEN * (chosen.flatten(0, -2).mean(dim=0) * odds.flatten(0, -2).mean(dim=0)).sum()
        gates = odds * chosen
        gates = gates / gates.sum(dim=-1, keepdim=True)
        # Masking gives the same outputs and gradients as gathering each expert's tokens, and keeps shapes static.
        hidden = self.up(x).relu().unflatten(-1, (EXPERTS, -1)) * gates.unsqueeze(-1)
        mixed: Tensor = self.down(hidden.flatten(-2))
        return mixed


class MoERecipe(GPTRecipe):
    def _model(self) -> nn.Module:
        return GPT(self.width, feed=Experts)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """With the Switch Transformer's penalty for uneven routing, which the held-out loss leaves out."""
        loss = super().loss(model, batch)
        for layer in model.modules():
            if isinstance(layer, Experts):
                loss = loss + BALANCE * (layer.imbalance - 1)
                layer.imbalance = layer.imbalance.detach()  # or the module would hold the graph, and refuse a deepcopy
        return loss
