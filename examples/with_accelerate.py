"""An Accelerate loop with gradient accumulation as a learner.

FARFLUNG_LEARNER=one accelerate launch examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import nn

import farflung

accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 4))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))

with farflung.join(model, optimizer) as run:  # after prepare
    torch.manual_seed(run.data_seed + run.steps * accelerator.num_processes + accelerator.process_index)
    tokens = 0
    while not run.finished:
        inputs = torch.randn(128, 16, device=accelerator.device)
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sin())
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        tokens += len(inputs)
        if accelerator.sync_gradients:  # the optimizer has really stepped
            run.step(tokens=tokens, loss=loss)
            tokens = 0

accelerator.print(f"{run.name}: {run.stop_reason} after {run.steps} steps")
