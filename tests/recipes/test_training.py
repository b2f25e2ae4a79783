"""The reference learner's own loop, with a stand-in for the run."""

from contextlib import nullcontext
from itertools import islice

import pytest

import farflung
from farflung_services.recipes.catalog import load_recipe
from farflung_services.recipes.training import WARM_UP_STEPS, train


class ShortRun:
    name, data_seed, tokens, steps, stop_reason = "a", 7, 0, 0, "stopped"

    def __init__(self, saved=None, total_tokens=None):
        self.saved, self.resumed, self.total_tokens, self.rates = saved, saved is not None, total_tokens, []

    def join(self, model, optimizer, state, **where):
        self.optimizer, self.batches, self.where = optimizer, state["data"], where
        if self.saved:
            self.batches.load_state_dict(self.saved)
        return nullcontext(self)

    def step(self, tokens, loss):
        self.steps, self.tokens = self.steps + 1, self.tokens + tokens
        self.rates.append(self.optimizer.param_groups[0]["lr"])

    @property
    def finished(self):
        return self.steps >= 3


@pytest.fixture(scope="module")
def recipe():
    return load_recipe()


def trained(recipe, run, monkeypatch):
    monkeypatch.setitem(vars(farflung), "join", run.join)
    train(recipe, store="folder", redis=None, name="a", region="eu", device="CPU")
    return run


def position(recipe, seed, drawn):
    batches = recipe.batches(seed)
    list(islice(batches, drawn))
    return batches.state_dict()


def test_a_new_learner_takes_the_runs_data_seed_and_warms_up(recipe, monkeypatch):
    run = trained(recipe, ShortRun(), monkeypatch)
    assert run.where == {"store": "folder", "redis": None, "name": "a", "region": "eu"}
    assert (run.batches.state_dict(), run.tokens) == (position(recipe, 7, 3), 3 * recipe.tokens_per_step)
    assert run.rates == pytest.approx([recipe.learning_rate * step / WARM_UP_STEPS for step in (1, 2, 3)])


def test_a_resumed_learner_carries_on_in_its_data(recipe, monkeypatch):
    run = trained(recipe, ShortRun(saved=position(recipe, 7, 10)), monkeypatch)
    assert run.batches.state_dict() == position(recipe, 7, 13)


def test_with_a_budget_the_rate_is_left_to_the_runs_progress(recipe, monkeypatch):
    schedules = []
    monkeypatch.setitem(vars(farflung), "ProgressLR", lambda optimizer, schedule: schedules.append(schedule))
    run = trained(recipe, ShortRun(total_tokens=10**6), monkeypatch)
    assert (schedules, run.rates) == ([recipe.schedule], [recipe.learning_rate] * 3)
