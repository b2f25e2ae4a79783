"""The usual tutorial's loop, with a fixed seed. It prints each step's examples and rate, and saves at its end."""

import json
import os
import sys
import time

import torch
from torch import nn

EXAMPLES, EPOCHS, RATE = 96, 3, 0.01
torch.manual_seed(0)
inputs = torch.randn(EXAMPLES, 8)
examples = torch.utils.data.TensorDataset(torch.arange(EXAMPLES), inputs, inputs[:, :4].sin())
model = bare = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
sampler = None
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model, sampler = nn.parallel.DistributedDataParallel(model), torch.utils.data.DistributedSampler(examples)
loader = torch.utils.data.DataLoader(examples, 4, shuffle=not sampler, sampler=sampler)
optimizer = torch.optim.AdamW(model.parameters(), RATE)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))

for epoch in range(EPOCHS):
    if sampler:
        sampler.set_epoch(epoch)
    for numbers, x, y in loader:
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        step = {"examples": numbers.tolist(), "rate": optimizer.param_groups[0]["lr"] / RATE}
        optimizer.zero_grad()
        scheduler.step()
        sys.stdout.write(f"step {json.dumps(step | {'by': os.environ.get('FARFLUNG_LEARNER')})}\n")
        sys.stdout.flush()
        time.sleep(0.03)  # as a real step leaves time for the other learner
    with torch.no_grad():
        print("held out", sum(nn.functional.mse_loss(bare(x), y).item() for _, x, y in loader))

if not os.environ.get("RANK", "").strip("0"):
    torch.save(bare.state_dict(), f"{os.environ.get('FARFLUNG_LEARNER')}.pt")
if sampler:
    torch.distributed.destroy_process_group()
