"""A stack's command alone, and then as two learners, of which one is killed and started again."""

import argparse
import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks import ROOT
from benchmarks.harness import Site, local_site, print_table
from benchmarks.stacks.inputs import prepare
from benchmarks.stacks.recipes import ENVIRONMENT, STACKS, Stack
from farflung_services.local.copies import own_variables
from farflung_services.status.history import history

FARFLUNG = (sys.executable, "-m", "farflung_services.cli")


def _start(run: Site, name: str, command: list[str]) -> subprocess.Popen[bytes]:
    ports = {key: value for key, value in own_variables({}, 1, 2).items() if key.endswith("PORT")}
    words = ("env", "--chdir", run.processes.folder, *FARFLUNG, "run", "--name", name, "--", *command)
    return run.processes.start(name, *words, **ports)


def _merges(run: Site, name: str) -> int:
    return sum(
        entry.learner == name for commit in history(run.ledger) for entry in commit.merged if not commit.fragment
    )


def measure(stack: Stack, steps: int, kill: bool, halve: bool) -> tuple[float, float, int]:
    """The two held-out losses, and how many rounds the second learner has been in since it was last started."""
    with local_site(start_learners=2, learner_timeout_s=5) as run, contextlib.chdir(run.processes.folder):
        prepare(Path(), 10**6)
        alone = run.processes.start("alone", "env", "--chdir", Path.cwd(), *stack.train(steps, "alone"))
        run.processes.finish([alone], 1800)
        run.synchronizer("sync", "--linger")
        parts = 2 if halve else 1
        train = partial(replace(stack, batch=stack.batch // parts).train, parts * steps)
        learners, before = [_start(run, name, train(name)) for name in "ab"], 0
        if kill:
            run.wait(lambda: _merges(run, "b") >= 5, "the first rounds")
            first = [psutil.Process(learners[0].pid), *psutil.Process(learners[0].pid).children(recursive=True)]
            for process in (*psutil.Process(learners[1].pid).children(recursive=True), learners[1]):
                process.kill()
            for process in first:  # a tiny run would be over before a stack has loaded again
                process.suspend()
            learners[1], before = _start(run, "b", train("b")), _merges(run, "b")
            run.wait(lambda: run.processes.log("b").count("farflung: schedule:") > 1, "the second start")
            for process in first:
                process.resume()
        run.processes.finish(learners, 1800)
        subprocess.run(
            [*FARFLUNG, "export", "--store", run.ledger.store.url, "export"], check=True, capture_output=True
        )
        return stack.held_out_loss("alone"), stack.held_out_loss("export"), _merges(run, "b") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stacks", nargs="*", default=list(STACKS), metavar="STACK", help=", ".join(STACKS))
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--no-kill", action="store_true")
    parser.add_argument("--halve-batch", action="store_true", help="give the learners half the batch, twice the steps")
    options, rows = parser.parse_args(), []
    os.environ.update(ENVIRONMENT | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"})
    for name in options.stacks:
        alone, ours, rounds = measure(STACKS[name], options.steps, not options.no_kill, options.halve_batch)
        rows.append((name, f"{alone:.3f}", f"{ours:.3f}", f"{ours / alone - 1:+.1%}", rounds))
        print(*rows[-1], file=sys.stderr)
    print_table("Stacks", ("stack", "alone", "two learners", "difference", "rounds after the kill"), rows)


if __name__ == "__main__":
    main()
