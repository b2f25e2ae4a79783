"""Scripts with a loop of their own, which know nothing of Farflung."""

import os
import re
import shlex
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch

from farflung.protocol.work import work_in
from integrations.auto.commands import PYTHON, SCRIPTS, ledger_here, one_learner, published, run_here, seen, steps
from launch.slurm import slurm_cluster
from support.cluster import assert_same
from support.servers import free_port

TWO_OPTIMIZERS = SCRIPTS / "two_optimizers.py"
TORCHRUN = (PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")


@pytest.mark.parametrize(("launcher", "ranks"), [((PYTHON,), 1), (TORCHRUN, 2)], ids=["python", "torchrun"])
def test_the_epochs_and_the_schedule_are_the_whole_runs_and_the_last_save_holds_its_weights(launcher, ranks):
    output = run_here(*launcher, SCRIPTS / "epochs.py")
    rehearsed = Counter(number for step in steps(output) if step["rate"] == 1 for number in step["examples"])
    extra = seen(output) - Counter(3 * list(range(96)))
    assert min(seen(output).values()) >= 3 and extra.total() == 2 * 4 * ranks and extra <= rehearsed, output
    assert min(step["rate"] for step in steps(output)) < 0.2
    for name in ("learner-1", "learner-2"):
        assert_same(torch.load(f"{name}.pt"), published())
    for finding in ("model: Sequential, with 420 trainable", "optimizers: AdamW", "96 examples are shared", "3 epochs"):
        assert finding in output
    assert f"farflung export --store {Path('farflung-run').absolute()}" in output


def test_two_optimizers_make_one_step_and_a_fixed_seed_gives_each_learner_its_own_batches():
    output = run_here(PYTHON, TWO_OPTIMIZERS, 21)
    batches = Counter(re.findall(r"step (\d+) (\[.*?\])", output))
    assert [step for (step, _), count in batches.items() if count > 1] == ["0"]  # the rehearsal
    assert "optimizers: AdamW, Muon" in output and "its own 21 steps" in output
    assert work_in(ledger_here().heads()).tokens == 2 * 20 * 2 * 64
    final, saves = published(), [torch.load(path)["model"] for path in Path().glob("learner-*.pt")]
    assert any(all(torch.equal(save[name], final[name]) for name in final) for save in saves)  # of the last to leave


def test_when_the_budget_is_spent_first_the_script_ends_through_its_own_save():
    output = run_here(PYTHON, TWO_OPTIMIZERS, 400, total_tokens=4000)
    assert output.count("step 399 ") == 2 and "remaining steps change no weight" in output
    for name in ("learner-1", "learner-2"):
        assert_same(torch.load(f"{name}.pt")["model"], published())


def test_of_two_learners_on_the_same_batches_one_stops_with_an_error():
    output = run_here(PYTHON, TWO_OPTIMIZERS, 500, "--fixed", code=1)
    assert output.count("step 499 ") == 1 and re.search(
        r"UsageError: learner-\d stops, .* the very same batches", output
    )


def test_sigterm_reaches_the_script_and_its_work_is_merged_and_it_resumes_after_a_kill(cluster):
    cluster.start(sync_every=4)
    for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        before = cluster.version()
        with one_learner(cluster, PYTHON, TWO_OPTIMIZERS, 10**6) as learner:
            cluster.wait(lambda: cluster.version() > before + 1 or learner.process.poll(), "merges")  # noqa: B023
            learner.process.send_signal(number)
            assert learner.process.wait(60) == status, learner.output()
        cluster.wait(lambda: cluster.state_of("a") == "left", "the learner to leave")
    assert cluster.learner("a").steps > 16


PDSH = """#!/bin/sh
# Like ssh, it keeps no variable. The arguments are -S -f N -w HOSTS, and then the command.
shift 5
case "$*" in pkill*) exit ;; esac
exec env -i PATH="$PATH" GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 sh -c "$(echo "$*" | sed 's/%n/0/')"
"""


def test_deepspeeds_engine_joins_through_its_launcher_for_other_nodes_which_is_told_no_secret(cluster, monkeypatch):
    cluster.start(sync_every=4)
    Path("hosts").write_text("127.0.0.1 slots=1\n")
    Path("pdsh").write_text(PDSH)
    Path("pdsh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setenv("FARFLUNG_ADMIN_TOKEN", "hunter2")
    place = ("--hostfile=hosts", "--force_multi", "--no_ssh_check", "--master_addr=127.0.0.1")
    launcher = (Path(PYTHON).with_name("deepspeed"), *place, f"--master_port={free_port()}")
    with one_learner(cluster, *launcher, SCRIPTS / "with_deepspeed.py") as learner:
        assert learner.process.wait(600) == 0, learner.output()
    assert_same(torch.load("last.pt"), cluster.published())
    assert work_in(cluster.ledger.heads()).steps == 16
    assert all(commit.merged[0].norm > 0 for commit in cluster.commits())
    assert "export FARFLUNG_STORE=" in learner.output() and "hunter2" not in learner.output()


def test_srun_takes_it_to_every_node_though_the_job_passes_no_variable_on(cluster, monkeypatch):
    cluster.start(sync_every=4)
    as_rank = f"RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} GLOO_SOCKET_IFNAME=lo"
    script = f"{as_rank} OMP_NUM_THREADS=1 exec {shlex.join([PYTHON, str(SCRIPTS / 'epochs.py')])}"
    with slurm_cluster(monkeypatch):
        monkeypatch.setenv("SLURM_EXPORT_ENV", "NONE")
        with one_learner(cluster, "srun", "--nodes=2", "/bin/sh", "-c", script) as learner:
            assert learner.process.wait(600) == 0, learner.output()
    assert_same(torch.load("a.pt"), cluster.published())
    assert work_in(cluster.ledger.heads()).tokens == 3 * 96


def test_a_script_that_joins_by_itself_is_left_to(cluster):
    cluster.start(sync_every=4)
    Path("own.py").write_text(
        "import farflung, torch\n"
        "from support.cluster import small_model, train_step\n"
        "model = small_model()\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "train_step(model, optimizer, 0, 99)\n"
        "with farflung.join(model, optimizer) as run:\n"
        "    for step in range(8):\n"
        "        run.step(tokens=7, loss=train_step(model, optimizer, 0, step))\n"
    )
    with one_learner(cluster, PYTHON, "own.py") as learner:
        assert learner.process.wait(120) == 0, learner.output()
    assert cluster.status().tokens == 56 and "optimizers:" not in learner.output()


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ("echo hello", 1, "ended without joining"),
        ("echo hello; exit 7", 7, "hello"),
        ("echo hello; kill -USR1 $$", -signal.SIGUSR1, "hello"),
    ],
)
def test_the_exit_status_is_the_commands_and_not_joining_is_an_error(cluster, script, status, words):
    cluster.init()
    with one_learner(cluster, "sh", "-c", script) as learner:
        assert learner.process.wait(60) == status
    assert learner.stdout.read_text() == "hello\n" and words in learner.output()


UNCLEAR = """
import torch
from torch import nn
first, second = nn.Linear(2, 2), nn.Linear(2, 2)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()][:{count}], 0.1)
for step in range(6):
    (first.weight.square().sum() + first.bias.sum() + {more}).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("count", "more", "flags", "words"),
    [
        (4, "second.weight.sum()", (), "nn.ModuleDict"),
        (2, 0, (), "--tokens-per-step"),
        (2, 0, ("--tokens-per-step", 5), ""),
    ],
)
def test_what_cannot_be_told_is_refused_with_what_settles_it(cluster, count, more, flags, words):
    cluster.start(sync_every=4)
    Path("unclear.py").write_text(UNCLEAR.format(count=count, more=more))
    with one_learner(cluster, PYTHON, "unclear.py", flags=flags) as learner:
        assert learner.process.wait(120) == bool(words) and words in learner.output(), learner.output()
    assert words or cluster.status().tokens == 25


TWO_STAGES = """
import torch
model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
for trained in (model, {second}):
    optimizer = torch.optim.SGD(trained.parameters(), 0.1)
    for step in range(6):
        trained(torch.randn(5, 2)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("second", "status", "words"), [("model", 1, "begins a second training"), ("other", 0, "not part of the run")]
)
def test_a_second_stage_does_not_train_alone_unnoticed(cluster, second, status, words):
    cluster.start(sync_every=4)
    Path("stages.py").write_text(TWO_STAGES.format(second=second))
    with one_learner(cluster, PYTHON, "stages.py") as learner:
        assert learner.process.wait(120) == status and learner.output().count(words) == 1, learner.output()
