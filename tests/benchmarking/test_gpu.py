"""`make gpu`, tiny and on the CPU."""

import json
import os
import subprocess
import sys

import pytest
from benchmarks.gpu.sizing import COST_OF_BOTH, LEARNERS, MOST_PASSES, SCALES, fit

from cli.command import without_redis_server
from support.tools import ROOT

FULL = SCALES["full"]


def benchmark(folder, *flags, code):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--device=cpu", f"--json={folder}/figures", *flags]
    environment = without_redis_server() | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(folder)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    assert not [name for name in os.listdir(folder) if name.startswith(("farflung-store", "farflung-benchmark"))]
    return json.loads((folder / "figures").read_text())


@pytest.mark.slow
def test_every_part_runs_without_a_server(tmp_path):
    figures = benchmark(tmp_path, code=0)
    speed, loss = figures["speed"], figures["loss"]
    assert "skipped" in figures["tests"]["result"]
    assert speed["rounds"] >= SCALES["tiny"].enough_rounds and 0 < speed["goodput, %"] < 100
    assert loss["tokens, Farflung"] >= loss["tokens, data-parallel"]
    assert max(loss["loss, Farflung"], loss["loss, data-parallel"]) < loss["loss, untrained"] - 1


@pytest.mark.slow
def test_a_part_that_is_out_of_time_fails_and_the_next_is_still_tried(tmp_path):
    figures = benchmark(tmp_path, "--seconds=0", "--parts", "tests", "loss", code=1)
    assert all("waited" in figures[part]["failed"] for part in ("tests", "loss"))


def test_the_large_model_has_a_billion_parameters():
    assert FULL.large.parameters == pytest.approx(1e9, rel=0.05)


def test_a_faster_card_gets_a_larger_model_and_both_trainings_fit():
    rungs = []
    for seconds_a_parameter in (1e-6, 1e-9, 1e-12):
        rung, steps = fit(FULL, 200, 40_000_000, lambda shape: shape.parameters * seconds_a_parameter)  # noqa: B023
        assert COST_OF_BOTH * LEARNERS * steps * FULL.ladder[rung].parameters * seconds_a_parameter <= 200
        assert LEARNERS * steps * FULL.rows * FULL.ladder[rung].context <= MOST_PASSES * 40_000_000
        rungs.append(rung)
    assert 0 == rungs[0] < rungs[1] < rungs[2]
