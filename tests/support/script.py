"""A training script for tests that kill, freeze or signal a real learner. It reports to NAME.json."""

import json
import logging
import signal
import time
from pathlib import Path

import torch

import farflung
from support.cluster import small_model, train_step


class Position:
    def __init__(self):
        self.batches = 0

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def report(name, **facts):
    Path(f"{name}.partial").write_text(json.dumps(facts))
    Path(f"{name}.partial").replace(f"{name}.json")


logging.basicConfig(level=logging.INFO)
signal.signal(signal.SIGTERM, lambda *_: print("the script's own handler ran", flush=True))
model, position = small_model(), Position()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
with farflung.join(model, optimizer, state={"scheduler": scheduler, "data": position}) as run:
    report(
        run.name,
        resumed=run.resumed,
        steps=run.steps,
        data_seed=run.data_seed,
        batches=position.batches,
        lr=optimizer.param_groups[0]["lr"],
        adam_steps=[int(state["step"]) for state in optimizer.state.values()],
    )
    while not run.finished:
        time.sleep(0.02)  # the accelerator
        loss = train_step(model, optimizer, run.data_seed % 2**32, position.batches)
        scheduler.step()
        position.batches += 1
        run.step(tokens=16, loss=loss)
torch.save(model.state_dict(), f"{run.name}.pt")
print(f"{run.stop_reason} after {run.steps} steps")
