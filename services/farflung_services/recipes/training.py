"""The reference learner: an ordinary training loop, with `farflung.join` around it."""

import logging
import time

import torch

import farflung
from farflung.schema.errors import UsageError
from farflung_services.recipes.recipe import Recipe

log = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 1.0
WARM_UP_STEPS = 50
LOG_EVERY_S = 5.0


def train(
    recipe: Recipe,
    *,
    store: str | None,
    redis: str | None,
    name: str | None = None,
    region: str = "",
    device: str | None = None,
) -> None:
    """Train as one learner of a run, until it finishes."""
    model = recipe.build_model().to(usable_device(device))
    optimizer = recipe.build_optimizer(model)
    batches = recipe.batches(0)
    with farflung.join(
        model, optimizer, state={"data": batches}, store=store, redis=redis, name=name, region=region
    ) as run:
        if not run.resumed:
            batches.load_state_dict(recipe.batches(run.data_seed).state_dict())
        scheduled = run.total_tokens is not None
        if scheduled:
            farflung.ProgressLR(optimizer, recipe.schedule)
        log_at = time.monotonic()
        while not run.finished:
            if not scheduled:
                for group in optimizer.param_groups:
                    group["lr"] = recipe.learning_rate * min(1.0, (run.steps + 1) / WARM_UP_STEPS)
            batch = next(batches)
            loss = recipe.loss(model, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad()
            run.step(tokens=recipe.tokens(batch), loss=loss.item())
            if time.monotonic() >= log_at:
                log_at = time.monotonic() + LOG_EVERY_S
                log.info("%s: step %d, loss %.3f, %d tokens in the run", run.name, run.steps, loss.item(), run.tokens)
    log.info("%s: done after %d steps (%s)", run.name, run.steps, run.stop_reason)


def usable_device(name: str | None) -> torch.device:
    name = (name or ("cuda" if torch.cuda.is_available() else "cpu")).strip().lower()
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError):  # which one depends on the kind of device that is missing
        raise UsageError(f"PyTorch cannot use the device {name!r} here; try cpu, or cuda:0 if there is a GPU") from None
    return probe.device
