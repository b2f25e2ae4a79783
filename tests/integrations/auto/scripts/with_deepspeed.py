"""DeepSpeed's own loop, with ZeRO 2."""

import deepspeed
import torch
from torch import nn

import support.deepspeed_on_gloo  # noqa: F401

torch.manual_seed(0)
model, inputs = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(64, 8)
config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 0.01), config=config)
for _ in range(2):
    for x in torch.utils.data.DataLoader(inputs, 4, shuffle=True):
        engine.backward(nn.functional.mse_loss(engine(x), x[:, :4].sin()))
        engine.step()
torch.save(model.state_dict(), "last.pt")
