"""The three parts. Each is given its seconds, kills its processes when they are up, and returns its figures."""

import json
import os
import sys
import time
from dataclasses import dataclass
from statistics import fmean, median
from subprocess import Popen

from benchmarks import ROOT
from benchmarks.gpu.sizing import LEARNERS, SCALES
from benchmarks.harness import Processes, Site, local_site, processes

Figures = dict[str, float | str]

GPU_TESTS = ("tests/numerics/test_device_kernels.py", "tests/learner/model/test_cuda.py")
REPORTING_S = 15.0
"""What the large model's learner leaves itself to drain the stream, count its memory and exit."""
STARTING_S = 50.0
"""Of the comparison of loss: imports, trial steps, joining, leaving and evaluating."""


@dataclass(frozen=True)
class Parts:
    scale: str
    device: str

    @property
    def _threads(self) -> dict[str, str]:
        return {"OMP_NUM_THREADS": str(max(1, min(8, len(os.sched_getaffinity(0)) // 3)))}

    def _start(self, children: Processes, role: str, name: str, **options: object) -> Popen[bytes]:
        arguments = (role, self.scale, self.device, children.folder / f"{name}.json", json.dumps(options))
        command = (sys.executable, "-m", "benchmarks.gpu.workers", *arguments)
        return children.start(name, *command, FARFLUNG_LEARNER=name, **self._threads)

    def _start_synchronizer(self, run: Site) -> None:
        run.processes.start("sync", sys.executable, "-m", "farflung_services.cli", "sync", **self._threads)

    def tests(self, seconds: float) -> Figures:
        files = [ROOT / name for name in GPU_TESTS if self.device == "cuda" or "cuda" in name]
        with processes({}) as children:
            command = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--embedded-bus")
            pytest = children.start("pytest", *command, *files)
            try:
                children.finish([pytest], seconds)
            finally:
                print(children.log("pytest"), file=sys.stderr)
            return {"result": children.log("pytest").splitlines()[-1]}

    def speed(self, seconds: float) -> Figures:
        scale, deadline = SCALES[self.scale], time.time() + seconds
        with local_site(sync_every=scale.sync_every) as run:
            self._start_synchronizer(run)
            enough = run.processes.folder / "enough"
            child = self._start(run.processes, "speed", "large", until=deadline - REPORTING_S, enough=str(enough))

            def done() -> bool:
                if min(run.versions()) >= scale.enough_rounds:
                    enough.touch()
                return child.poll() == 0

            run.wait(done, "the large model's learner", deadline - time.time())
            report, rounds = run.processes.report("large"), fmean(run.versions())
        if rounds < 1:
            raise RuntimeError(
                f"no whole round fitted in {seconds:.0f} s, of which joining took {report['join_s']:.0f}"
            )
        held, span_s, parameters = sorted(report["held_s"]), report["span_s"], report["parameters"]
        return {
            "parameters": parameters,
            "tokens a step": report["tokens_a_step"],
            "a step alone, ms": 1e3 * report["alone_step_s"],
            "join, s": report["join_s"],
            "rounds": rounds,
            "effective H": len(held) / rounds,
            "goodput, %": 100 * (1 - sum(held) / span_s),
            "speed against training alone, %": 100 * report["alone_step_s"] * len(held) / span_s,
            "stream held a step, median, ms": 1e3 * median(held),
            "stream held a step, 99th percentile, ms": 1e3 * held[len(held) * 99 // 100],
            "stream held a step, longest, ms": 1e3 * held[-1],
            "extra device memory, MB": report["device_bytes"] / 1e6,
            "pinned memory, bytes a parameter": report["pinned_bytes"] / parameters,
            "extra host memory, bytes a parameter": report["host_bytes"] / parameters,
        }

    def loss(self, seconds: float) -> Figures:
        scale, deadline = SCALES[self.scale], time.time() + seconds
        with processes({}) as children:
            child = self._start(children, "data_parallel", "baseline", seconds=max(seconds - STARTING_S, seconds / 4))
            children.finish([child], seconds)
            baseline = children.report("baseline")
        shape, names = scale.ladder[baseline["rung"]], [f"l{number}" for number in range(LEARNERS)]
        tokens_a_step = scale.rows * shape.context
        tokens = LEARNERS * baseline["steps"] * tokens_a_step
        with local_site(total_tokens=tokens, start_learners=LEARNERS) as run:
            self._start_synchronizer(run)
            learners = [
                self._start(run.processes, "learner", name, rung=baseline["rung"], seed=seed)
                for seed, name in enumerate(names, start=1)
            ]
            run.processes.finish(learners, deadline - time.time())
            reports, rounds = [run.processes.report(name) for name in names], fmean(run.versions())
        return {
            "parameters": shape.parameters,
            "tokens, data-parallel": tokens,
            "tokens, Farflung": tokens_a_step * sum(report["steps"] for report in reports),
            "rounds": rounds,
            "effective H": fmean(report["steps"] for report in reports) / rounds,
            "loss, untrained": baseline["untrained"],
            "loss, data-parallel": baseline["loss"],
            "loss, Farflung": max(report["loss"] for report in reports),
        }
