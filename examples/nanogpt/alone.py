"""A small GPT on the bytes of a text file, in the manner of nanoGPT: python SCRIPT TEXT [ITERATIONS]"""

import math
import sys
from pathlib import Path

import torch
from torch import nn

BATCH, CONTEXT, WIDTH, PEAK_LR, WARM_UP, EVALUATE_EVERY = 8, 32, 64, 3e-3, 20, 100
max_iters = int(sys.argv[2]) if len(sys.argv) > 2 else 2000
data = torch.tensor(list(Path(sys.argv[1]).read_bytes()))
splits = {"train": data[: len(data) * 9 // 10], "val": data[len(data) * 9 // 10 :]}
torch.manual_seed(1337)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.blocks(self.tokens(inputs) + self.places.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


def get_batch(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    rows = splits[split][torch.randint(len(splits[split]) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
    return rows[:, :-1], rows[:, 1:]


def get_lr(iteration: float) -> float:
    return PEAK_LR * min((iteration + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * iteration / max_iters))


@torch.no_grad()
def evaluate_and_save() -> None:
    loss = sum(model(*get_batch("val")).item() for _ in range(10)) / 10
    print(f"iteration {iteration}: validation loss {loss:.3f}")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iteration": iteration}, "ckpt.pt")


model, iteration = GPT(), 0
optimizer = torch.optim.AdamW(model.parameters(), PEAK_LR)
if Path("ckpt.pt").exists():
    saved = torch.load("ckpt.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    iteration = saved["iteration"]

while iteration < max_iters:
    for group in optimizer.param_groups:
        group["lr"] = get_lr(iteration)
    loss = model(*get_batch("train"))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    iteration += 1
    if iteration % EVALUATE_EVERY == 0:
        evaluate_and_save()

evaluate_and_save()
