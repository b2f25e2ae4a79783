"""A synthetic learner process: a stack of linear layers, and a sleep that stands in for an accelerator.

    python -m benchmarks.workload --layers 24 --width 1024 --step-s 0.1 --report learner.json

It reads FARFLUNG_* like any script, trains until the run ends or SIGTERM, and writes each step's times to the report.
With torchrun's variables set for several ranks, it is one rank of an FSDP2 learner on Gloo.
"""

import argparse
import ctypes
import json
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

TOKENS_PER_STEP = 1024
NOISE_VALUES = 1 << 22


def build_model(layers: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    linears = (nn.Linear(width, width) for _ in range(layers))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return nn.Sequential(*linears)
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return fully_shard(nn.Sequential(*(fully_shard(linear, mesh=mesh) for linear in linears)), mesh=mesh)


class Update:
    """A cheap stand-in for an optimizer step, whose sum over an interval is dense and Gaussian.

    Each step adds noise to a `1 / spread` share of the tensors in turn. Doing all of them on every step would
    take the very cores that the sleep is meant to leave free.
    """

    def __init__(self, model: nn.Module, seed: int, spread: int = 8) -> None:
        self._parameters = [p.detach().to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
        self._generator = torch.Generator().manual_seed(seed)
        self._noise = torch.randn(2 * NOISE_VALUES, generator=self._generator).mul_(1e-3)
        self._spread, self._steps = spread, 0

    @torch.no_grad()
    def __call__(self) -> None:
        self._steps += 1
        for number, parameter in enumerate(self._parameters):
            if (number // 2 + self._steps) % self._spread == 0:
                for stretch in parameter.view(-1).split(NOISE_VALUES):
                    start = int(torch.randint(NOISE_VALUES, (), generator=self._generator))
                    stretch.add_(self._noise[start : start + len(stretch)])


class Steps:
    """Times the library's share of each step. The sleep and the update together take `step_s`."""

    def __init__(self, step_s: float, update: Callable[[], None]) -> None:
        self._step_s, self._update = step_s, update
        self.began: list[float] = []
        self.held: list[float] = []

    def take(self, call_library: Callable[[], object]) -> None:
        began = time.time()
        self._update()
        time.sleep(max(0.0, began + self._step_s - time.time()))
        if dist.is_initialized():
            dist.barrier()  # as the collectives of a real step keep the ranks together
        entered = time.perf_counter()
        call_library()
        self.held.append(time.perf_counter() - entered)
        self.began.append(began)

    def own_cpu_s(self, count: int) -> float:
        """The CPU time of a step without any library, over `count` steps that are then forgotten."""
        before = time.process_time()
        for _ in range(count):
            self.take(lambda: None)
        self.began, self.held = [], []
        return (time.process_time() - before) / count

    def write(self, path: Path, **facts: object) -> None:
        staged = path.with_suffix(".partial")
        staged.write_text(json.dumps({"began": self.began, "held": self.held, **facts}))
        staged.replace(path)


def resident_bytes(field: str = "VmRSS", pid: int | str = "self") -> int:
    """A process's memory now, or with "VmHWM" at its peak. Linux only."""
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def reset_peak_bytes() -> int:
    """Give freed memory back, so that it neither counts as a peak nor hides one. Returns the resident size."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--step-s", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report", type=Path, required=True)
    return parser


def main() -> None:
    import farflung

    parser = arguments()
    parser.add_argument("--adam", action="store_true", help="hold AdamW's state, so that it is saved")
    parser.add_argument("--report-every", type=int, default=0, help="steps; for a process that may be killed")
    parser.add_argument("--own-steps", type=int, default=0, help="steps before joining, to time the workload's own CPU")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_num_threads(1)
    model = build_model(options.layers, options.width)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters() if options.adam else ():
        moments = {key: torch.rand_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    steps, join = Steps(options.step_s, Update(model, options.seed)), farflung.join
    import farflung.transport.store.s3  # so that the memory of imports is not counted below

    own = {"own_cpu_s": steps.own_cpu_s(options.own_steps)} if options.own_steps else {}
    before = reset_peak_bytes() if dist.is_initialized() else resident_bytes()
    with join(model, optimizer) as run:
        while not run.finished:
            steps.take(lambda: run.step(tokens=TOKENS_PER_STEP))
            if options.report_every and len(steps.held) % options.report_every == 0:
                steps.write(options.report)
        steps.write(options.report, extra_bytes=resident_bytes("VmHWM") - before, cpu_s=time.process_time(), **own)


if __name__ == "__main__":
    main()
