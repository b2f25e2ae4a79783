"""Train one PyTorch model across datacenters, on unequal and unreliable machines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from farflung.schema.errors import FarflungError

if TYPE_CHECKING:
    from farflung.learner.following import follow
    from farflung.learner.joining import join
    from farflung.learner.loading import load
    from farflung.learner.run import Run
    from farflung.learner.schedule import ProgressLR
    from farflung.learner.version import Version

__all__ = ["FarflungError", "ProgressLR", "Run", "Version", "follow", "join", "load"]

# Imported on first use, so that the admin commands start without loading torch.
_HOMES = {
    "follow": "following",
    "join": "joining",
    "load": "loading",
    "Run": "run",
    "ProgressLR": "schedule",
    "Version": "version",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'farflung' has no attribute {name!r}")
    return getattr(import_module(f"farflung.learner.{_HOMES[name]}"), name)
