"""DeepSpeed with ZeRO stage 1, 2 or 3: `torchrun --nproc-per-node 2 examples/with_deepspeed.py 3`."""

import sys

import deepspeed
import torch
from torch import nn

import farflung

torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 1))
config = {"train_micro_batch_size_per_gpu": 64, "zero_optimization": {"stage": int(sys.argv[1])}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3), config=config)

with farflung.join(engine) as run:
    torch.manual_seed(run.data_seed + torch.distributed.get_rank())
    while not run.finished:
        inputs = torch.randn(64, 16, device=engine.device)
        loss = nn.functional.mse_loss(engine(inputs), inputs.sum(1, keepdim=True).sin())
        engine.backward(loss)
        engine.step()
        run.step(tokens=len(inputs), loss=loss)

print(f"{run.name}: {run.stop_reason} after {run.steps} steps")
torch.distributed.destroy_process_group()
