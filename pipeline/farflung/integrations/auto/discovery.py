"""Finding a plain loop's model and schedulers from its optimizers, and the generators from which it draws its data."""

import gc
import random
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from farflung.integrations.auto.loops import script_frames
from farflung.integrations.schedulers import can_pace
from farflung.learner.model.optimizers import unwrap_optimizer
from farflung.learner.model.sharding.flat import is_a
from farflung.learner.model.tensors import unwrap
from farflung.schema.errors import UsageError
from farflung.schema.wire import digest

T = TypeVar("T")

BY_HAND = "add `with farflung.join(model, optimizer) as run:` around the loop, and `run.step(tokens=n)` after each step"


def _instances(kind: type[T]) -> list[T]:
    """Nothing else knows what holds a parameter, or what steps an optimizer."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    found = [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]
    if was_frozen:
        gc.freeze()
    return found


def held_by(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def find_model(stepping: Any) -> nn.Module:
    """The outermost module that holds an optimizer's parameters."""
    modules = [module for module in _instances(nn.Module) if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    held = held_by(stepping)
    roots = [m for m in modules if id(m) not in inner and held <= set(map(id, m.parameters()))]
    if not roots:
        raise UsageError(
            f"no one module holds all that {type(stepping).__name__} trains, so it is not clear what the model is. "
            f"Put its parts in one nn.ModuleDict, which needs no other change, or {BY_HAND}"
        )
    # Of several wrappers of one model, that which says most about its ranks.
    roots.sort(key=lambda root: (sum(1 for _ in unwrap(root).modules()), -sum(1 for _ in root.modules())))
    return roots[0]


def find_optimizers(model: nn.Module, made: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that the script steps, and those that keep the state. They differ where one is a list of others."""
    own = set(map(id, model.parameters()))
    for other in made:
        with_gradients = (p for group in other.param_groups for p in group["params"] if p.grad is not None)
        if any(id(parameter) not in own for parameter in with_gradients):
            raise UsageError(
                f"the script also trains tensors outside its {type(unwrap(model)).__name__}, with a "
                f"{type(other).__name__}. Put all that it trains in one nn.ModuleDict, or {BY_HAND}"
            )
    ours = [one for one in made if held_by(one) & own]
    parts = {id(one): [part for value in vars(one).values() for part in _listed(value) if part in ours] for one in ours}
    outer = [one for one in ours if not any(one in others for others in parts.values())]
    keeping = ([one] if is_a(one, "ZeroRedundancyOptimizer") else parts[id(one)] or [one] for one in outer)
    return outer, [one for some in keeping for one in some]


def _listed(value: object) -> list[Any]:
    listed = value if isinstance(value, list | tuple) else [value]
    return [one for one in listed if isinstance(one, torch.optim.Optimizer)]


def find_schedulers(optimizers: Sequence[Any]) -> list[Any]:
    found = [one for one in _instances(LRScheduler) if unwrap_optimizer(getattr(one, "optimizer", None)) in optimizers]
    parts = {id(part) for one in found for part in getattr(one, "_schedulers", ())}
    return [one for one in found if id(one) not in parts and can_pace(one)]


def _generators(frame: FrameType) -> Iterator[Any]:
    yield from (random, np.random, torch.default_generator)
    yield from torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    kinds = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    named = (
        value for caller in script_frames(frame) for value in (*caller.f_globals.values(), *caller.f_locals.values())
    )
    yield from {id(value): value for value in named if type(value) in kinds}.values()


def reseed(frame: FrameType, seed: object) -> None:
    """Each new seed follows from the generator's old one too, so ranks that drew alike, or apart, still do."""
    for generator in _generators(frame):
        old = generator.initial_seed() if isinstance(generator, torch.Generator) else generator.random()
        new = int(digest(f"{seed}/{old}".encode())[:8], 16)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(new)
        elif isinstance(generator, np.random.Generator):
            bits: Any = type(generator.bit_generator)
            generator.bit_generator.state = bits(new).state
        else:
            generator.seed(new)
