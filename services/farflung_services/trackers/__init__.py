"""Sending a run's curves and events to the experiment trackers that people have."""

from importlib import import_module

from farflung.schema.errors import UsageError
from farflung_services.trackers.interface import Tracker

TRACKERS = {"tensorboard": "TensorBoard", "mlflow": "MLflow", "wandb": "WeightsAndBiases"}
"""Each name is also a module here, and an extra."""


def tracker_class(target: str) -> tuple[type[Tracker], str]:
    """And what follows the colon."""
    name, _, place = target.strip().partition(":")
    if (name := name.strip().lower()) not in TRACKERS or (name == "tensorboard" and not place.strip()):
        raise UsageError("--to must be tensorboard:DIR, mlflow[:URI] or wandb[:PROJECT]")
    try:
        return getattr(import_module(f"{__name__}.{name}"), TRACKERS[name]), place.strip()
    except ImportError as error:
        raise UsageError(f"cannot import {error.name}; install Farflung with its [{name}] extra") from None
