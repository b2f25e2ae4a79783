"""A module and its data for Lightning's command line."""

import json
import os
import time

import lightning
import torch
from lightning.pytorch.cli import LightningCLI


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def training_step(self, numbers):
        record = {"examples": numbers.tolist(), "by": os.environ["FARFLUNG_LEARNER"]}
        print(f"step {json.dumps(record)}\n", end="", flush=True)
        time.sleep(0.03)
        self.log("largest", numbers.max().float())
        return self.net(numbers.float()[:, None] / 96).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(96), batch_size=4, shuffle=True)


LightningCLI(Module, seed_everything_default=1)
