"""`farflung plan` against a run that none of its constants came from.

    sudo python -m benchmarks.wan.plan_check

Two learners really train a transformer, with AdamW, on other links and with another codec than benchmarks.wan's.
It needs what that needs, and takes about a minute.
"""

import argparse
import inspect
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import psutil
import torch
from torch import nn

from benchmarks.harness import Site, peak_bytes, print_table, processes
from benchmarks.wan.network import HOME, Link, Region, regions
from benchmarks.workload import Steps, resident_bytes
from farflung.ledger.ledger import Ledger
from farflung.schema.settings import parse_settings
from farflung.transport.urls import open_store
from farflung_services.preflight.job import Job
from farflung_services.preflight.plan import Plan, make_plan
from farflung_services.status.history import history
from support.servers import MinioServer, RedisServer

LINKS = (Link("near", 400, 10), Link("far", 80, 60))
STEP_S, TOKENS = 0.25, 32
MODULE = (sys.executable, "-m", "benchmarks.wan.plan_check")


def build_model(width: int) -> nn.Module:
    """It learns to fill in the masked bytes of Python source."""
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, norm_first=True) for _ in range(3))
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.Linear(width, 256))


def learn(width: int, report: Path) -> None:
    import farflung
    import farflung.transport.store.s3  # so that the memory of imports is not counted below

    model, text = build_model(width), torch.tensor(list(inspect.getsource(argparse).encode()))
    optimizer, join = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), farflung.join
    torch.manual_seed(os.getpid())

    def train() -> None:
        start = int(torch.randint(len(text) - TOKENS, ()))
        batch = text[start : start + TOKENS]
        optimizer.zero_grad(set_to_none=False)
        nn.functional.cross_entropy(model(batch * (torch.rand(TOKENS) > 0.3)), batch).backward()
        optimizer.step()

    train(), train()
    steps, before, began = Steps(STEP_S, train), resident_bytes("VmHWM"), time.time()
    with join(model, optimizer) as run:
        join_s = time.time() - began
        while not run.finished:
            steps.take(lambda: run.step(tokens=TOKENS))
    steps.write(report, extra_bytes=resident_bytes("VmHWM") - before, join_s=join_s)


def compare(site: Site, places: Sequence[Region], width: int, plan: Plan) -> None:
    synchronizer = psutil.Process(site.synchronizer().pid)
    site.wait(site.channel.leases, "the synchronizer")
    imports = synchronizer.memory_info().rss
    for place in places:  # the near one supplies the weights, so the far one's join is a download
        name = place.link.name
        flags = ("--width", width, "--report", site.processes.folder / f"{name}.json")
        site.processes.start(name, *place.inside, *MODULE, *flags, FARFLUNG_LEARNER=name)
        site.wait(site.ledger.genesis, "the weights")
    site.wait(lambda: min(site.versions()) >= 1, "the first versions")
    began, cpu_s = time.time(), sum(synchronizer.cpu_times()[:2])
    site.wait(lambda: site.ledger.control().end or min(site.versions()) >= plan.run.rounds - 2, "the rounds")
    cores = (sum(synchronizer.cpu_times()[:2]) - cpu_s) / (time.time() - began)
    held = peak_bytes(synchronizer.pid) - imports
    far = next(beat for _, beat in site.channel.learners() if beat.learner == "far")
    site.wait(lambda: all(child.poll() is not None for child in site.processes.children.values()), "the end")
    report, commits = site.processes.report("far"), [commit for commit in history(site.ledger) if commit.version]
    full = [commit for commit in commits if len(commit.merged) == len(LINKS) and not commit.final]
    chains = [[commit for commit in full if commit.fragment == index] for index in range(plan.fragments)]
    figures = {
        "interval, s": (plan.interval_s, median(b.time - a.time for chain in chains for a, b in pairwise(chain))),
        "call to the slowest answer, s": (plan.answer_s, median(commit.round_s for commit in full)),
        "answer to adoption, s": (plan.round_trip_s - plan.stages_s["call"], far.flight_steps * far.mean_step_s),
        "contribution, MB": (plan.contribution_bytes / 1e6, fmean(m.ref.size for c in full for m in c.merged) / 1e6),
        "update, MB": (plan.update_bytes / 1e6, fmean(commit.update.size for commit in full) / 1e6),
        "joining at the start, s": (plan.first_upload_s, report["join_s"]),
        "rounds": (plan.run.rounds, len(commits) / plan.fragments),
        "training, s": (
            plan.run.duration_s - 2 * plan.first_upload_s,
            max(commit.time for commit in commits) - report["began"][0],
        ),
        "a learner's extra memory, MB": (plan.learner_memory_bytes / 1e6, report["extra_bytes"] / 1e6),
        "the synchronizer's extra memory, MB": (plan.synchronizer_memory_bytes / 1e6, held / 1e6),
        "the synchronizer's cores": (plan.synchronizer_cores, cores),
    }
    rows = [(name, f"{ours:.2f}", f"{real:.2f}", f"{ours / real:.2f}") for name, (ours, real) in figures.items()]
    print_table(f"H = {plan.sync_every}, P = {plan.fragments}", ("figure", "predicted", "measured", "ratio"), rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=170, help="of each learner")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--at-home", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.report:
        learn(options.width, options.report)
        return 0
    if not options.at_home:
        return subprocess.run(["unshare", "--net", *MODULE, "--at-home", *sys.argv[1:]], check=False).returncode
    parameters, far = sum(tensor.numel() for tensor in build_model(options.width).parameters()), LINKS[-1]
    job = Job(parameters, STEP_S, len(LINKS), far.mbps, far.rtt_ms, sync_cores=2, tokens_per_step=TOKENS)
    given = {"total_tokens": options.steps * len(LINKS) * TOKENS, "start_learners": len(LINKS)}
    given |= {"upload_codec": "int8", "warm_up_rounds": 0, "save_every": 0}
    given["merge"] = "rda"  # a plan assumes that learners even out on a GPU
    plan = make_plan(job, parse_settings(given))
    settings = parse_settings(given | {"sync_every": plan.sync_every, "fragments": plan.fragments})
    with (
        regions(LINKS) as places,
        MinioServer(host=HOME) as minio,
        RedisServer("--protected-mode", "no", host=HOME) as redis,
    ):
        os.environ.update(minio.env)
        url = minio.new_store_url()
        ledger = Ledger.create(open_store(url), settings)
        with processes({"FARFLUNG_STORE": url, "FARFLUNG_REDIS": redis.url}) as children:
            compare(Site(minio, redis, ledger, children), places, options.width, plan)
    return 0


if __name__ == "__main__":
    sys.exit(main())
