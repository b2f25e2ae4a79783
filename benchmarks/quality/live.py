"""The headline runs with real processes: `farflung train` and `farflung sync`, on MinIO and Redis."""

import sys

import farflung
from benchmarks import harness
from benchmarks.quality import models
from benchmarks.quality.trial import Result, Trial, measure
from farflung_services.admin.history import history

TIMEOUT_S = 1800


def train_live(trial: Trial) -> Result:
    recipe = models.recipe(trial.recipe)
    budget = trial.steps * recipe.tokens_per_step
    with harness.site(total_tokens=budget, start_learners=trial.learners, **trial.settings) as site:
        site.synchronizer()
        command = (sys.executable, "-m", "farflung_services.cli", "train", "--recipe", trial.recipe, "--device", "cpu")
        names = [f"learner-{number}" for number in range(trial.learners)]
        for child in [site.processes.start(name, *command, "--name", name) for name in names]:
            child.wait(TIMEOUT_S)
        site.processes.check()
        model, commits, trained = recipe.build_model(), list(history(site.ledger)), site.ledger.control().tokens
        farflung.load(model, store=site.processes.environment["FARFLUNG_STORE"])
        merged = [entry for commit in commits for entry in commit.merged]
        return measure(trial, model, []) | {
            "trained": round(trained / budget, 3),
            "merged": round(sum(entry.tokens for entry in merged) / len(site.versions()) / trained, 3),
            "per_round": round(len(merged) / sum(site.versions()), 2),
            "rounds": max(site.versions()),
        }
