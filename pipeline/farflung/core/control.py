"""The admin chain: what operators and synchronizers have decided, and how each action changes it."""

import math
from typing import Any, Literal

from farflung.core.errors import NotFoundError, UsageError
from farflung.core.settings import Settings
from farflung.core.wire import Count, Frozen, Token


class Checkpoint(Frozen):
    name: str
    versions: tuple[Count, ...]
    snapshots: tuple[Count, ...]
    """The snapshot from which each version is read."""
    tokens: Count


class End(Frozen):
    reason: Literal["budget", "stopped"]
    position: Count


class Control(Frozen):
    """The state after some prefix of the chain."""

    position: Count = 0
    settings: Settings
    started: bool = False
    paused: tuple[str, ...] = ()
    quarantined: dict[str, str] = {}  # noqa: RUF012
    weights: dict[str, float] = {}  # noqa: RUF012
    checkpoints: dict[str, Checkpoint] = {}  # noqa: RUF012
    floors: dict[int, int] = {}  # noqa: RUF012
    epoch: Count = 0
    """The position of the last rollback."""
    rollback: Checkpoint | None = None
    end: End | None = None
    sealed: tuple[Count, ...] = ()
    """Fragments that have had their last round."""
    tokens: Count = 0
    """The run's count when a fragment was last sealed."""

    def holds(self, learner: str) -> bool:
        return learner in self.paused or learner in self.quarantined

    def weight(self, learner: str) -> float:
        return self.weights.get(learner, 1.0)

    def finished(self, fragments: int) -> bool:
        return self.end is not None and len(self.sealed) >= fragments

    def checkpoint(self, name: str) -> Checkpoint:
        if name not in self.checkpoints:
            raise NotFoundError(
                f"no checkpoint is named {name!r}; the run has: {', '.join(self.checkpoints) or 'none'}"
            )
        return self.checkpoints[name]


class Change(Frozen):
    """One action. Which fields matter depends on `action`."""

    action: Literal[
        "pause", "resume", "weight", "quarantine", "set", "stop", "checkpoint", "unpin", "rollback",
        "start", "budget", "seal", "floor",
    ]  # fmt: skip
    name: str = ""
    """A learner or a checkpoint."""
    weight: float | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012
    checkpoint: Checkpoint | None = None
    floors: dict[int, int] = {}  # noqa: RUF012
    fragment: Count = 0
    tokens: Count = 0
    """The run's count as the author saw it."""
    since: Count = 0
    """What the decision rests on: the end's position for a seal, the epoch for a budget."""
    reason: str = ""

    @property
    def routine(self) -> bool:
        """Bookkeeping that the audit log skips."""
        return self.action in ("floor", "seal")


class Amendment(Frozen):
    """One record of the chain. It holds the whole resulting state, so that a reader needs only the newest."""

    run: Token
    token: Token
    time: float
    author: str
    change: Change
    control: Control
    previous_audited: Count = 0
    """The position of the last earlier record that is not routine."""


def amend(control: Control, change: Change) -> Control:
    """The state after `change`; the same object if it changes nothing."""
    update = _effect(control, change, control.position + 1)
    if all(getattr(control, field) == value for field, value in update.items()):
        return control
    return control.model_copy(update=update | {"position": control.position + 1})


def _effect(control: Control, change: Change, position: int) -> dict[str, Any]:
    name = change.name
    reopened: dict[str, Any] = {"end": None, "sealed": ()}
    match change.action:
        case "pause":
            return {"paused": tuple(sorted({*control.paused, name}))}
        case "resume":
            paused = tuple(other for other in control.paused if other != name)
            return {"paused": paused, "quarantined": _without(control.quarantined, name)}
        case "quarantine":
            return {"quarantined": {name: change.reason} | control.quarantined}
        case "weight":
            if change.weight is None or not math.isfinite(change.weight) or change.weight < 0:
                raise UsageError(f"a weight must be a finite number, 0 or more, not {change.weight}")
            return {"weights": _without(control.weights, name) | ({} if change.weight == 1 else {name: change.weight})}
        case "set":
            settings = control.settings.changed(change.settings)
            old, new = control.settings.total_tokens, settings.total_tokens
            raised = new != old and (new is None or new > max(old or 0, control.tokens))
            return {"settings": settings} | (reopened if raised else {})
        case "start":
            return {"started": True}
        case "stop":
            return {"end": control.end or End(reason="stopped", position=position)}
        case "budget":
            spent = change.since == control.epoch and change.tokens >= (control.settings.total_tokens or math.inf)
            return {"end": control.end or End(reason="budget", position=position)} if spent else {}
        case "seal":
            if control.end is None or control.end.position != change.since or change.fragment in control.sealed:
                return {}
            return {"sealed": (*control.sealed, change.fragment), "tokens": max(control.tokens, change.tokens)}
        case "floor":
            return {"floors": control.floors | {f: max(v, control.floors.get(f, 0)) for f, v in change.floors.items()}}
        case "checkpoint":
            # Clean-up records a floor, then deletes below it. Both go through this chain, so either the pin comes
            # first and clean-up spares it, or the floor comes first and the pin is not taken.
            assert change.checkpoint is not None
            if any(base < control.floors.get(index, 0) for index, base in enumerate(change.checkpoint.snapshots)):
                return {}
            return {"checkpoints": {name: change.checkpoint} | control.checkpoints}
        case "unpin":
            return {"checkpoints": _without(control.checkpoints, name)}
        case "rollback":
            checkpoint = control.checkpoint(name)
            return {"epoch": position, "rollback": checkpoint, "tokens": checkpoint.tokens} | reopened


def _without(mapping: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}
