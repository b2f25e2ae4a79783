"""In nanochat's manner: Muon and AdamW, accumulation, a rate set by hand, and batches from a seeded generator."""

import itertools
import os
import sys
import time

import torch
from torch import nn

STEPS = int(sys.argv[1])
torch.manual_seed(42)
model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16, bias=False), nn.ReLU(), nn.Linear(16, 32))
others = [parameter for parameter in model.parameters() if parameter is not model[1].weight]
optimizers = [torch.optim.AdamW(others, 0.02), torch.optim.Muon([model[1].weight], 0.02)]


def batches():
    for start in itertools.count():
        fixed = (start + torch.arange(64)).view(4, 16) % 31
        yield fixed if "--fixed" in sys.argv else torch.randint(31, (4, 16))


stream = batches()
for step in range(STEPS):
    for _ in range(2):
        tokens = next(stream)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() + 1)
        (loss / 2).backward()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = 0.02 * (1 - step / STEPS)
        optimizer.step()
    model.zero_grad(set_to_none=True)
    os.write(1, f"step {step} {tokens[0].tolist()}\n".encode())
    time.sleep(0.02)
torch.save({"model": model.state_dict()}, f"{os.environ.get('FARFLUNG_LEARNER')}.pt")
