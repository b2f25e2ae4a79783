"""The processes that use the device: `python -m benchmarks.gpu.workers ROLE SCALE DEVICE REPORT OPTIONS_AS_JSON`."""

import json
import logging
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import farflung
from benchmarks.gpu.device import Mark, peak_bytes, pinned_bytes
from benchmarks.gpu.model import Shape, Training
from benchmarks.gpu.sizing import LEARNERS, SCALES, Scale, fit
from benchmarks.gpu.text import Text

Report = dict[str, Any]


def seconds_a_step(step: Callable[[], object], device: str, count: int = 12) -> float:
    for _ in range(3):  # the first steps allocate, and choose kernels
        step()
    start = Mark(device)
    for _ in range(count):
        step()
    return Mark(device).seconds_since(start) / count


def _host_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def speed(scale: Scale, device: str, until: float, enough: str) -> Report:
    """The large model on random tokens: alone, and then in a run until a Unix time or the file `enough` exists."""
    shape, join = scale.large, farflung.join
    gigabytes = torch.cuda.get_device_properties(0).total_memory / 1e9 if device == "cuda" else 0
    rows = max(1, min(16, int((gigabytes - 12) / 3)))  # 8 GB of weights and state, and about 2 GB for each row
    backend = "nccl" if device == "cuda" else "gloo"  # one card holds one rank
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    training = Training(shape, device, torch.bfloat16)

    def step() -> torch.Tensor:
        return training.step(torch.randint(shape.vocabulary, (rows, shape.context + 1), device=device))

    alone_s = seconds_a_step(step, device)
    device_before, host_before, asked_at = peak_bytes(device), _host_peak_bytes(), time.time()
    run = join(training.model, training.optimizer)
    joined_at, start, marks = time.time(), Mark(device), []
    while not marks or (time.time() < until and not Path(enough).exists()):
        loss = step()
        entered = Mark(device)
        run.step(tokens=rows * shape.context, loss=loss)
        marks.append((entered, Mark(device)))
    report = {
        "parameters": sum(parameter.numel() for parameter in training.model.parameters()),
        "tokens_a_step": rows * shape.context,
        "alone_step_s": alone_s,
        "join_s": joined_at - asked_at,
        "span_s": marks[-1][1].seconds_since(start),
        "held_s": [left.seconds_since(entered) for entered, left in marks],
        "device_bytes": peak_bytes(device) - device_before,
        "pinned_bytes": pinned_bytes(device),
        "host_bytes": _host_peak_bytes() - host_before,
    }
    run.abandon()
    torch.distributed.destroy_process_group()
    return report


def data_parallel(scale: Scale, device: str, seconds: float) -> Report:
    """Choose the size that lets both trainings end within `seconds`, and train it on all learners' batches at once."""
    text = Text(device, scale.ladder[0].context, scale.text_bytes)

    def step_s(shape: Shape) -> float:
        trial = Training(shape, device)
        return seconds_a_step(lambda: trial.step(text.batch(scale.rows)), device)

    rung, steps = fit(scale, seconds, len(text), step_s)
    training = Training(scale.ladder[rung], device)
    untrained = text.held_out_loss(training.model)
    for step in range(steps):
        training.step(text.batch(LEARNERS * scale.rows), step / steps)
    return {"rung": rung, "steps": steps, "untrained": untrained, "loss": text.held_out_loss(training.model)}


def learner(scale: Scale, device: str, rung: int, seed: int) -> Report:
    shape = scale.ladder[rung]
    text, training = Text(device, shape.context, scale.text_bytes), Training(shape, device)
    torch.manual_seed(seed)
    with farflung.join(training.model, training.optimizer) as run:
        while not run.finished:
            loss = training.step(text.batch(scale.rows), run.progress)
            run.step(tokens=scale.rows * shape.context, loss=loss)
    return {"steps": run.steps, "loss": text.held_out_loss(training.model)}  # leaving has put the published weights in


def main() -> None:
    role, scale, device, report, options = sys.argv[1:]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    work = {"speed": speed, "data_parallel": data_parallel, "learner": learner}[role]
    Path(report).write_text(json.dumps(work(SCALES[scale], device, **json.loads(options))))


if __name__ == "__main__":
    main()
