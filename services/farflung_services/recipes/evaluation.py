"""The reference evaluator: a recipe's held-out figures for the global model, as the run goes on."""

import logging
import time

import farflung
from farflung_services.recipes.recipe import Recipe
from farflung_services.recipes.training import usable_device

log = logging.getLogger(__name__)

MOST_BUSY = 0.1
"""Without `every_tokens`, it rests between two versions, to be busy for about this share of the time."""
LONGEST_REST_S = 3.0


def evaluate(recipe: Recipe, *, store: str | None, every_tokens: int | None, device: str | None) -> None:
    model = recipe.build_model().to(usable_device(device))
    for version in farflung.follow(model, store, every_tokens):
        began_at, figures = time.monotonic(), recipe.evaluate(model)
        version.log({f"held_out_{name}": value for name, value in figures.items()})
        log.info("held-out loss %.3f at %s tokens", figures["loss"], f"{version.tokens:,}")
        if every_tokens is None:
            time.sleep(min(LONGEST_REST_S, (time.monotonic() - began_at) * (1 / MOST_BUSY - 1)))
