"""`farflung.load`."""

import os

import torch
from torch import nn

from farflung.core.layout import mismatch
from farflung.learner.tensors import ModelTensors
from farflung.ledger.ledger import Ledger
from farflung.ledger.weights import read_weights


def load(model: nn.Module, *, store: str | os.PathLike[str] | None = None, checkpoint: str | None = None) -> None:
    """Put a run's newest published weights, or a checkpoint's, into `model`. Needs the store alone.

    Names and shapes must be the run's; precision and `requires_grad` may differ. On an error the model is untouched.
    """
    tensors, ledger = ModelTensors(model), Ledger.open(store)
    theirs = {name: spec for spec in ledger.require_genesis().layout.tensors for name in (spec.name, *spec.aliases)}
    ours = {name: spec for spec in tensors.specs for name in (spec.name, *spec.aliases)}
    problems = [f"the run has a tensor {name!r} that this model lacks" for name in theirs if name not in ours]
    for name, spec in ours.items():
        if name not in theirs:
            problems.append(f"this model has a tensor {name!r} that the run lacks")
        elif spec.shape != theirs[name].shape:
            problems.append(
                f"tensor {name!r} has shape {list(spec.shape)} here and {list(theirs[name].shape)} in the run"
            )
        elif theirs.get(spec.name, theirs[name]) is not theirs[name]:
            problems.append(f"tensor {name!r} is tied to {spec.name!r} here and not in the run")
    if problems:
        raise mismatch(problems[:3])
    weights = read_weights(ledger, checkpoint)
    with torch.no_grad():
        for spec in tensors.specs:
            tensors.places[spec.name].slab().write(0, weights[theirs[spec.name].name].view(-1))
