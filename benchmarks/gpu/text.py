"""Text that needs no download: the Python sources of PyTorch, as bytes."""

from pathlib import Path

import torch
from torch import Tensor

STRETCH = 4096
HELD_OUT_EVERY = 100
EVALUATED_WINDOWS = 1024


class Text:
    def __init__(self, device: str, context: int, limit: int) -> None:
        text = bytearray()
        for path in sorted(Path(torch.__file__).parent.rglob("*.py")):
            text += path.read_bytes() if len(text) < limit else b""
        stretches = torch.frombuffer(text, dtype=torch.uint8)[:limit].unfold(0, STRETCH, STRETCH).to(device)
        held = torch.arange(len(stretches), device=device) % HELD_OUT_EVERY == HELD_OUT_EVERY // 2
        self._training = stretches[~held].flatten().unfold(0, context + 1, 1)
        self._held_out = stretches[held].unfold(1, context + 1, context).flatten(0, 1)

    def __len__(self) -> int:
        return len(self._training)

    def batch(self, rows: int) -> Tensor:
        """Drawn on the device, with its global generator."""
        return self._training[torch.randint(len(self), (rows,), device=self._training.device)].long()

    @torch.no_grad()
    def held_out_loss(self, model: torch.nn.Module) -> float:
        windows = self._held_out[:: -(-len(self._held_out) // EVALUATED_WINDOWS)]
        return sum(model(rows.long()).item() * len(rows) for rows in windows.split(32)) / len(windows)
