"""A pipeline of two stages: `torchrun --nproc-per-node 2 examples/with_pipeline.py`."""

import os

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import farflung

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
first = torch.distributed.get_rank() == 0

whole = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 1))
model = (whole[:2] if first else whole[2:]).to(device)  # a slice keeps the whole model's names, as a stage must
schedule = ScheduleGPipe(PipelineStage(model, 0 if first else 1, 2, device), 4, nn.functional.mse_loss)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with farflung.join(model, optimizer) as run:
    torch.manual_seed(run.data_seed)
    while not run.finished:
        inputs, losses = torch.randn(64, 16, device=device), []
        if first:
            schedule.step(inputs)
        else:
            schedule.step(target=inputs.sum(1, keepdim=True).sin(), losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        run.step(tokens=len(inputs), loss=torch.stack(losses).mean() if losses else None)

print(f"{run.name}: {run.stop_reason} after {run.steps} steps")
torch.distributed.destroy_process_group()
