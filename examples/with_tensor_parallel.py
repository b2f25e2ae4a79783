"""Tensor parallelism inside FSDP2: `torchrun --nproc-per-node 4 examples/with_tensor_parallel.py`."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import farflung

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (torch.distributed.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))

model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 1))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with farflung.join(model, optimizer) as run:
    torch.manual_seed(run.data_seed + mesh["dp"].get_local_rank())  # the ranks of one "tp" group draw the same batch
    while not run.finished:
        inputs = torch.randn(64, 16, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.step(tokens=len(inputs), loss=loss)  # Farflung counts each batch once

print(f"{run.name}: {run.stop_reason} after {run.steps} steps")
torch.distributed.destroy_process_group()
