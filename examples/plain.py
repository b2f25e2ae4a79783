"""A plain PyTorch script as a learner.

farflung up --set total_tokens=2e6      # in another terminal; then export what it prints
FARFLUNG_LEARNER=one python examples/plain.py
"""

import math

import torch
from torch import nn

import farflung


def batch(seed: int, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A function of the learner's seed and its step count, so a restart carries on where its save left off."""
    inputs = torch.randn(256, 16, generator=torch.Generator().manual_seed(seed + (step << 12)))
    return inputs, inputs[:, :4].sin()


model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
farflung.ProgressLR(optimizer, lambda progress: 0.55 + 0.45 * math.cos(math.pi * progress))

with farflung.join(model, optimizer) as run:
    while not run.finished:
        inputs, targets = batch(run.data_seed, run.steps)
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.step(tokens=len(inputs), loss=loss)

print(f"{run.name}: {run.stop_reason} after {run.steps} steps")
