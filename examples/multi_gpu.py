"""One learner made of several ranks, with DDP, FSDP2, FSDP1 or ZeroRedundancyOptimizer.

FARFLUNG_LEARNER=one torchrun --nproc-per-node 2 examples/multi_gpu.py [--fsdp | --fsdp1 | --zero]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import farflung

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 4)).to(device)
if "--fsdp" in sys.argv:
    model = fully_shard(model)  # a mesh of two dimensions makes it HSDP
elif "--fsdp1" in sys.argv:
    model = FullyShardedDataParallel(model, device_id=device)
else:
    model = nn.parallel.DistributedDataParallel(model)
if "--zero" in sys.argv:
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=3e-3)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with farflung.join(model, optimizer) as run:  # on every rank
    torch.manual_seed(run.data_seed + run.steps * dist.get_world_size() + dist.get_rank())
    while not run.finished:
        inputs = torch.randn(128, 16, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.step(tokens=len(inputs), loss=loss)  # this rank's tokens

print(f"{run.name}: {run.stop_reason} after {run.steps} steps")
dist.destroy_process_group()
