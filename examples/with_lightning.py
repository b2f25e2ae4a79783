"""A Lightning Trainer as a learner.

FARFLUNG_LEARNER=one python examples/with_lightning.py
"""

import lightning
import torch
from torch import nn

from farflung.integrations.lightning import FarflungCallback


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 4))

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(inputs), inputs[:, :4].sin())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


callback = FarflungCallback()
trainer = lightning.Trainer(max_epochs=-1, callbacks=[callback], logger=False, enable_checkpointing=False)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(65536, 16), batch_size=256, shuffle=True))

run = callback.run
print(f"{run.name}: {run.stop_reason} after {run.steps} steps")
