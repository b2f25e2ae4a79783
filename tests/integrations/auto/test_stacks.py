"""Training stacks, from their own packages and with their own commands."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from benchmarks.stacks.inputs import prepare
from benchmarks.stacks.recipes import ENVIRONMENT, STACKS, Titan, Trl

from cli.command import answer_here
from farflung.protocol.work import work_in
from farflung_services.status.history import history
from farflung_services.status.past import Past
from integrations.auto.commands import PYTHON, SCRIPTS, ledger_here, one_learner, run_here, seen
from support.cluster import assert_same
from support.tools import ROOT

STEPS = 16
CASES = {
    "torchtitan-fsdp2": Titan("torchtitan", ranks=2),
    "torchtitan-tensor-parallel": Titan("torchtitan", ranks=2, tensor_parallel=2),
    "torchtitan-0.4-fsdp2": Titan("torchtitan-0.4", ranks=2),
    "torchtitan-0.4-tensor-parallel": Titan("torchtitan-0.4", ranks=2, tensor_parallel=2),
    **{f"trl-{method}": Trl(method=method) for method in ("sft", "dpo", "grpo")},
    **{name: STACKS[name] for name in ("axolotl", "llamafactory")},
}


@pytest.mark.parametrize("stack", CASES.values(), ids=CASES)
def test_two_learners_take_the_commands_steps_between_them_and_it_saves_the_runs_weights(stack, monkeypatch):
    if not Path(stack.program("python")).exists():
        in_ci = os.environ.get("CI") and stack.environment == "torchtitan"
        (pytest.fail if in_ci else pytest.skip)(f"`make stacks` installs {stack.environment}")
    for name, value in (ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WITH_TRITON", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    prepare(Path(), 200)
    output = run_here(*stack.train(STEPS, "out"), quorum=2)  # or late work would count as fewer steps
    assert output.count(f"{STEPS} steps are the whole run's") == 2, output
    steps = Counter()
    for commit in history(ledger_here()):
        steps.update({entry.learner: entry.steps for entry in commit.merged if commit.fragment == 0})
    assert len(steps) == 2 and steps.total() == STEPS, output
    logged = {name for name, _ in Past(ledger_here()).curves()}
    assert {"learning_rate", "grad_norm"} <= logged and (getattr(stack, "method", "") != "grpo" or "reward" in logged)
    answer_here("export", "--store", "farflung-run", "export")
    for folder in ("out", "out-learner-2"):
        assert_same(stack.saved(folder), stack.exported("export"))


def test_lightnings_command_line():
    optimizer = ("--optimizer=AdamW", "--trainer.max_epochs=2", "--trainer.enable_progress_bar=false")
    output = run_here(PYTHON, SCRIPTS / "lightning_cli.py", "fit", "--trainer.accelerator=cpu", *optimizer)
    assert seen(output) == Counter(2 * list(range(96))), output
    assert ("largest", "learner-2") in Past(ledger_here()).curves()
    assert len(set(re.findall(r'"by": "(.*?)"', output))) == len(list(Path().glob("lightning_logs/*/*/*.ckpt"))) == 2


UNDER_ITS_OLDER_NAME = """
import pytorch_lightning, torch

class Module(pytorch_lightning.LightningModule):
    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

module = Module()
module.layer = torch.nn.Linear(4, 4)
trainer = pytorch_lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False)
trainer.fit(module, torch.utils.data.DataLoader(torch.randn(32, 4), 4))
pytorch_lightning.Trainer(max_epochs=1, accelerator="cpu").fit(module, [torch.randn(4, 4)])
"""


def test_lightning_joins_under_its_older_name_and_a_second_trainer_is_refused(cluster):
    cluster.start(sync_every=4)
    with one_learner(cluster, PYTHON, "-c", UNDER_ITS_OLDER_NAME) as learner:
        assert learner.process.wait(600) == 1 and "begins a second training" in learner.output(), learner.output()
    assert "16 steps are the whole run's" in learner.output() and work_in(cluster.ledger.heads()).tokens == 64
    assert_same(torch.load(next(Path().glob("checkpoints/*.ckpt")))["state_dict"], cluster.published())
