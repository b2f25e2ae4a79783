"""A script with a dependency of its own, which the Dockerfile beside it installs."""

import torch
from einops.layers.torch import Rearrange
from torch import nn

import farflung

model = nn.Sequential(
    Rearrange("batch row column -> batch (row column)"), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with farflung.join(model, optimizer) as run:
    torch.manual_seed(run.data_seed + run.steps)
    while not run.finished:
        grids = torch.randn(256, 8, 8)
        loss = nn.functional.mse_loss(model(grids), grids.amax(dim=2))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.step(tokens=len(grids), loss=loss)

print(f"{run.name}: {run.stop_reason} after {run.steps} steps")
