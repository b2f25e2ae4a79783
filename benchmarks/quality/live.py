"""A trial with real processes, on MinIO and Redis, behind a relay that delays every request to the store."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict

import farflung
from benchmarks import harness
from benchmarks.quality import models
from benchmarks.quality.trial import Result, Trial, measure
from benchmarks.quality.world import SLOW_UPLOAD_STEPS
from farflung_services.status.history import history
from support.relay import HttpRelay

TIMEOUT_S = 1800
STEP_S = 0.04
REQUESTS_A_ROUND = 5
USUAL_FLIGHT = 2


def train_live(trial: Trial) -> Result:
    recipe, count = models.recipe(trial.recipe), trial.learners + bool(trial.straggler)
    budget = trial.steps // trial.learners * count * recipe.tokens_per_step
    delay_s = (trial.flight - USUAL_FLIGHT) * STEP_S / REQUESTS_A_ROUND
    with harness.site(total_tokens=budget, start_learners=count, **trial.settings) as site, ExitStack() as stack:
        usual, slow = (stack.enter_context(HttpRelay(site.minio)) for _ in range(2))
        usual.delay_s = lambda _: delay_s
        slow.delay_s = lambda request: delay_s + SLOW_UPLOAD_STEPS * STEP_S * ("/contributions/" in request.path)
        site.processes.environment |= {"AWS_ENDPOINT_URL": usual.endpoint}
        site.synchronizer()
        command = (sys.executable, "-m", "benchmarks.quality.learner", json.dumps(asdict(trial)))
        children = [
            site.processes.start(
                f"learner-{number}",
                *(*command, number, STEP_S),
                FARFLUNG_LEARNER=f"learner-{number}",
                AWS_ENDPOINT_URL=(usual if number < trial.learners else slow).endpoint,
            )
            for number in range(count)
        ]
        site.wait(lambda: all(child.poll() is not None for child in children), "the learners", TIMEOUT_S)
        site.processes.check()
        model, commits = recipe.build_model(), list(history(site.ledger))
        farflung.load(model, store=site.processes.environment["FARFLUNG_STORE"])
        merged = [entry for commit in commits for entry in commit.merged]
        return measure(trial, model, []) | {
            "merged": round(sum(entry.tokens for entry in merged) / len(site.versions()) / budget, 3),
            "per_round": round(len(merged) / sum(site.versions()), 2),
            "rounds": max(site.versions()),
            "flight": round(min(heartbeat.flight_steps for _, heartbeat in site.channel.learners()), 1),
        }
