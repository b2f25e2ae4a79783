"""Noticing that two learners train on the same batches, as they do in a script that fixes its seed.

Their pseudo-gradients would show that only while they keep step. What the model is given shows it at any distance.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from farflung.ledger.channel import Channel
from farflung.numerics.values import hash_tensors
from farflung.protocol.learner import events as e
from farflung.protocol.same_data import SAME_DATA
from farflung.schema.errors import FarflungError, UsageError
from farflung.schema.messages import About
from farflung.transport.runtime import Runtime

STEPS = 4
VALUES = 4096
LOOKS, LOOK_S = 4, 1.0
ON_PURPOSE = "If that is meant, set FARFLUNG_SAME_DATA=allow"


class FirstBatches:
    """A hook on the model for the first few steps. It keeps a sample on the device, so no forward pass waits."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._samples: list[list[Tensor]] = []
        self._steps = 0
        self._traced = False
        # A script may call a method of its own, and so the model's parts but never the model.
        whole = [one for one in roots if _is_compiled(one) or isinstance(one, nn.parallel.DistributedDataParallel)]
        modules = [*roots, *(part for root in roots if root not in whole for part in root.children())]
        self._hooks = [
            module.register_forward_pre_hook(self, with_kwargs=True)
            for module in modules
            if not isinstance(module, torch.jit.ScriptModule) and module._compiled_call_impl is None
        ]

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return FirstBatches, ((),)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            self._traced = True
        elif torch.is_grad_enabled() and self._hooks and self._steps < STEPS and len(self._samples) == self._steps:
            given = [one for one in tree_leaves((args, kwargs)) if type(one) is Tensor and one.layout == torch.strided]
            flats = [one.detach().reshape(-1) for one in given if not (one.is_meta or one.is_nested)]
            self._samples.append([flat[:: len(flat) // VALUES | 1].clone() for flat in flats])

    def step(self) -> str | None:
        """The digest once it is known, and "" if the inputs say nothing. None before that."""
        self._steps += 1
        if self._steps < STEPS:
            return None
        if not self._traced:  # or taking the hooks away would have the model compiled again
            self.close()
        samples, self._samples = self._samples, []
        with suppress(RuntimeError):  # as of a tensor that a function transform made
            digests = [hash_tensors(tensor.cpu() for tensor in sample) for sample in samples]
            if len(set(digests)) > 1:  # or they may be positions, and no data
                return "".join(digest[:8] for digest in digests)
        return ""

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


class SameDataCheck:
    """Looks at the board a few times, in the background, and tells the protocol. Of two learners, just one stops.

    That is the later, which finds the other there before it has said anything. Of two at once, it is the last by name.
    """

    def __init__(
        self, runtime: Runtime, channel: Channel, name: str, about: About, tell: Callable[[e.Event], object]
    ) -> None:
        self._channel, self._name, self._about, self._tell, self._looks = channel, name, about, tell, 0
        self._allowed = os.environ.get("FARFLUNG_SAME_DATA", "").strip().lower() == "allow"
        self.worker = runtime.spawn("same-data", self._look)

    def _rivals(self) -> list[str]:
        with suppress(FarflungError):  # the heartbeat reports that Redis is away
            beats = (
                beat for _, beat in self._channel.learners() if beat.learner != self._name and beat.state != "left"
            )
            return sorted(beat.learner for beat in beats if beat.about.first_batches == self._about.first_batches)
        return []

    def _look(self) -> float:
        rivals = [] if self._allowed or self._looks > LOOKS else self._rivals()
        if rivals and (not self._looks or rivals[0] < self._name):
            error = UsageError(f"{self._name} stops, since it and {rivals[0]} {SAME_DATA}. {ON_PURPOSE}")
            self._looks = LOOKS
            self._tell(e.Failed("data", error, retried=False))
        elif not self._looks:
            self._tell(e.Described(self._about))
        self._looks += 1
        return LOOK_S if self._looks <= LOOKS else 86_400.0
