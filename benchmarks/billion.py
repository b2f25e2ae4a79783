"""A Llama of 1B parameters with two learners, a kill, a rejoin and an export, beside what `farflung plan` predicts.

    python -m benchmarks.billion

It needs 22 GB of memory and 45 GB of disk, and takes about a quarter of an hour. For all that to fit, the weights are
bf16, the inner optimizer is SGD inside the backward pass, and the synchronizer spills to disk.
"""

import argparse
import inspect
import logging
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import psutil
import torch
from torch import nn

from benchmarks.harness import Site, peak_bytes, print_table, site
from benchmarks.workload import Steps, reset_peak_bytes, resident_bytes
from farflung_services.preflight.job import Job
from farflung_services.preflight.plan import make_plan
from farflung_services.status.history import history

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "num_key_value_heads": 4}
H, TOKENS, RATE = 8, 16, 0.004
STEP_S = float(os.environ.get("BENCHMARK_STEP_S", 14))
"""A step sleeps for what its arithmetic leaves of this, so that two cores are enough."""
LOOPBACK_MBPS = 10_000


class _Product(torch.autograd.Function):
    """A linear layer that steps its own weight. In fp32, since most CPUs take forty times as long in bf16."""

    @staticmethod
    def forward(context, inputs, weight):
        context.inputs, context.weight = inputs.flatten(0, -2), weight.detach()
        return nn.functional.linear(inputs.float(), weight.float()).to(inputs.dtype)

    @staticmethod
    def backward(context, gradient):
        wide, gradient = context.weight.float(), gradient.float()
        passed_on = gradient @ wide
        context.weight.copy_(wide.addmm_(gradient.flatten(0, -2).T, context.inputs.float(), alpha=-RATE))
        return passed_on.to(context.inputs.dtype), None


def build_model(layers: int) -> nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**SHAPE | {"num_hidden_layers": layers})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    noise = torch.randn(1 << 27, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
    for number, parameter in enumerate(model.parameters()):
        start = 65_537 * number
        values = noise[start : start + parameter.numel()].view_as(parameter) if parameter.dim() > 1 else 1
        parameter.data[:] = values
    nn.Linear.forward = lambda layer, inputs: _Product.apply(inputs, layer.weight)
    return model


def learn(layers: int, report: Path) -> None:
    import farflung
    import farflung.transport.store.s3  # so that the memory of imports is not counted below

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    model, text, losses = build_model(layers), torch.tensor(list(inspect.getsource(argparse).encode())), []
    others = [parameter for name, parameter in model.named_parameters() if "norm" in name or "embed" in name]
    optimizer, join, training_s = torch.optim.SGD(others, RATE), farflung.join, [0.0]
    torch.manual_seed(os.getpid())

    def train() -> None:
        began, batch = time.thread_time(), text[int(torch.randint(len(text) - TOKENS, ())) :][None, :TOKENS]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        training_s[0] += time.thread_time() - began

    reset_peak_bytes()
    train()
    steps, before, began, cpu_s = Steps(STEP_S, train), resident_bytes("VmHWM"), time.time(), time.process_time()
    with join(model, optimizer) as run:
        joining = {"join_s": time.time() - began, "join_cpu_s": time.process_time() - cpu_s}
        joining["join_bytes"] = run._participant._driver.protocol.replica.accounts.counts["bytes_down"]
        cpu_s = time.process_time() - training_s[0]
        while not run.finished:
            own = {"cpu_s": time.process_time() - training_s[0] - cpu_s, "extra": resident_bytes("VmHWM") - before}
            steps.write(report, losses=losses, **own, **joining)
            steps.take(lambda: run.step(tokens=TOKENS, loss=losses[-1]))


def _start(run: Site, name: str, layers: int, report: str, **variables: str) -> None:
    path, variables = run.processes.folder / f"{report}.json", {"FARFLUNG_CACHE": str(run.processes.folder)} | variables
    command = (sys.executable, "-m", "benchmarks.billion", "--layers", layers, "--report", path)
    run.processes.start(name, *command, FARFLUNG_LEARNER=name, **variables)
    run.wait(path.exists, f"{name} to join")
    print(name, "has joined", file=sys.stderr, flush=True)


def _anonymous_bytes(pid: int) -> int:
    return resident_bytes("RssAnon", pid)


def measure(run: Site, layers: int) -> dict[str, tuple[float | None, float]]:
    synchronizer = psutil.Process(run.synchronizer("sync", "--memory-gb", 1).pid)
    run.wait(run.channel.leases, "the synchronizer")
    imports, most_anonymous = synchronizer.memory_info().rss, [0]
    _start(run, "a", layers, "a", FARFLUNG_CACHE="off")
    _start(run, "b", layers, "b")
    parameters = run.ledger.genesis().layout.parameters
    job = Job(parameters, STEP_S, 2, LOOPBACK_MBPS, rtt_ms=0, sync_cores=2, tokens_per_step=TOKENS)
    plan = make_plan(job, run.ledger.manifest.settings, fixed_interval=True)

    def after(rounds: float) -> tuple[float, float, float]:
        def passed() -> bool:
            most_anonymous[0] = max(most_anonymous[0], _anonymous_bytes(synchronizer.pid))
            return fmean(run.versions()) >= rounds

        run.wait(passed, "the rounds")
        print(f"{rounds} rounds", file=sys.stderr, flush=True)
        return fmean(run.versions()), sum(synchronizer.cpu_times()[:2]), run.processes.report("b")["cpu_s"]

    first = after(fmean(run.versions()) + 0.5)
    rounds, synchronizer_s, learner_s = (late - early for early, late in zip(first, after(first[0] + 2), strict=True))
    beat = next(beat for _, beat in run.channel.learners() if beat.learner == "b")
    full = [commit for commit in history(run.ledger) if len(commit.merged) == 2]
    chains = [[commit.time for commit in full if commit.fragment == index] for index in range(plan.fragments)]
    killed = run.processes.children.pop("b")
    killed.kill()
    killed.wait()
    after(fmean(run.versions()) + 0.25)
    _start(run, "b", layers, "b-again")
    since = time.time()
    merged = lambda: any(c.time > since and len(c.merged) == 2 for c in run.ledger.heads())  # noqa: E731
    run.wait(merged, "the learner that came back to merge")
    held = peak_bytes(synchronizer.pid) - imports
    a, b, again = map(run.processes.report, ("a", "b", "b-again"))
    run.processes.close()
    run.processes.children.clear()

    began, folder = time.time(), run.processes.folder / "export"
    command = ("-m", "farflung_services.cli", "export", folder)
    exporting = run.processes.start("export", sys.executable, *command)
    _, status, usage = os.wait4(exporting.pid, 0)
    assert status == 0, run.processes.log("export")
    return {
        "parameters, billions": (None, parameters / 1e9),
        "training loss, first step": (None, a["losses"][0]),
        "training loss, last 8 steps": (None, fmean(a["losses"][-8:])),
        "a contribution, MB": (plan.contribution_bytes / 1e6, fmean(m.ref.size for c in full for m in c.merged) / 1e6),
        "an update, MB": (plan.update_bytes / 1e6, fmean(commit.update.size for commit in full) / 1e6),
        "interval, s": (plan.interval_s, median(late - early for chain in chains for early, late in pairwise(chain))),
        "call to the slowest answer, s": (plan.answer_s, median(commit.round_s for commit in full)),
        "answer to adoption, s": (plan.round_trip_s - plan.stages_s["call"], beat.flight_steps * beat.mean_step_s),
        "a learner's CPU a round, s": (plan.learner_cores * plan.interval_s, learner_s / rounds),
        "the synchronizer's CPU a round, s": (plan.synchronizer_cores * plan.interval_s, synchronizer_s / rounds),
        "a learner's extra memory, GB": (plan.learner_memory_bytes / 1e9, max(a["extra"], b["extra"]) / 1e9),
        "the synchronizer's memory, with the pages of its files, GB": (
            plan.synchronizer_memory_bytes / 1e9,
            held / 1e9,
        ),
        "the same without them, GB": (None, (most_anonymous[0] - imports) / 1e9),
        "the first join, up and down, s": (2 * plan.first_upload_s, a["join_s"]),
        "the second join, s": (plan.first_upload_s, b["join_s"]),
        "its download, GB": (4 * parameters / 1e9, b["join_bytes"] / 1e9),
        "a rejoin with its disk, s": (None, again["join_s"]),
        "that one's download, GB": (None, again["join_bytes"] / 1e9),
        "export, s": (None, time.time() - began),
        "its peak memory with imports, GB": (None, usage.ru_maxrss * 1024 / 1e9),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=SHAPE["num_hidden_layers"])
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.report:
        learn(options.layers, options.report)
        return
    with site(sync_every=H, fragments=16, save_every=0, merge="rda", learner_timeout_s=60) as run:
        figures = measure(run, options.layers)
    rows = [
        (name, "" if ours is None else f"{ours:.2f}", f"{real:.2f}", "" if ours is None else f"{ours / real:.2f}")
        for name, (ours, real) in figures.items()
    ]
    print_table("A billion parameters", ("figure", "predicted", "measured", "ratio"), rows)


if __name__ == "__main__":
    main()
