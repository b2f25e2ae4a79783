"""The admin chain: what operators and synchronizers have decided, and how each action changes it."""

import math
from typing import Any, Literal

from farflung.schema.errors import NotFoundError, UsageError
from farflung.schema.settings import Settings
from farflung.schema.spans import Spans
from farflung.schema.wire import Count, Frozen, Nonce


class Checkpoint(Frozen):
    name: str
    versions: tuple[Count, ...]
    snapshots: tuple[Count, ...]
    """The snapshot from which each version is read."""
    tokens: Count
    examples: Spans = ()
    """The positions that every one of these versions holds."""
    saves: str = ""
    """The prefix of the copies of the learners' saves, as they stood. Empty if none were made."""
    time: float | None = None
    """Of its newest commit, in Unix seconds."""
    automatic: bool = False
    """Whether a later automatic checkpoint may take its place."""


class AutomaticMark(Frozen):
    """Where the run stood at its last automatic checkpoint. It outlasts an unpin, which would else be undone."""

    versions: tuple[Count, ...]
    tokens: Count
    generation: Count
    end: Count
    """The position of the end that the checkpoint marks; 0 if it marks none."""


class End(Frozen):
    reason: Literal["budget", "stopped", "data"]
    position: Count


class ControlState(Frozen):
    """The state after some prefix of the chain."""

    position: Count = 0
    settings: Settings
    started: bool = False
    paused: tuple[str, ...] = ()
    quarantined: dict[str, str] = {}  # noqa: RUF012
    weights: dict[str, float] = {}  # noqa: RUF012
    checkpoints: dict[str, Checkpoint] = {}  # noqa: RUF012
    last_automatic: AutomaticMark | None = None
    floors: dict[int, int] = {}  # noqa: RUF012
    generation: Count = 0
    """The position of the last rollback."""
    rollback: Checkpoint | None = None
    end: End | None = None
    sealed: tuple[Count, ...] = ()
    """Fragments that have had their last round."""

    def kept_ranges(self, fragment: int) -> list[tuple[int, int]]:
        """What clean-up leaves alone. Each range is a snapshot's version, and the last that is read from it."""
        pins = [*self.checkpoints.values(), *filter(None, [self.rollback])]
        pinned = [(pin.snapshots[fragment], pin.versions[fragment]) for pin in pins]
        return [*pinned, (self.floors.get(fragment, 0), 1 << 62)]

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


class AdminAction(Frozen):
    """One action. Which fields matter depends on `action`."""

    action: Literal[
        "pause", "resume", "weight", "quarantine", "set", "stop", "checkpoint", "unpin", "rollback",
        "start", "budget", "seal", "floor", "tune", "fork", "data",
    ]  # fmt: skip
    name: str = ""
    """A learner or a checkpoint."""
    weight: float | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012
    checkpoint: Checkpoint | None = None
    replaces: tuple[str, ...] = ()
    """The automatic checkpoints that make room for this one."""
    floors: dict[int, int] = {}  # noqa: RUF012
    snapshots: dict[int, tuple[Count, ...]] = {}  # noqa: RUF012
    """With the floors: by fragment, pinned versions that have a sound snapshot of their own."""
    fragment: Count = 0
    tokens: Count = 0
    """What the commits held, as the author saw them."""
    since: Count = 0
    """What the decision rests on: the end's position for a seal or a last checkpoint, and else the generation."""
    reason: str = ""

    @property
    def routine(self) -> bool:
        """Bookkeeping that the audit log skips."""
        return self.action in ("floor", "seal")


class AdminRecord(Frozen):
    """One record of the chain. It holds the whole resulting state, so that a reader needs only the newest."""

    TAG = "Amendment"
    run: Nonce
    nonce: Nonce
    time: float
    author: str
    admin_action: AdminAction
    control: ControlState
    previous_audited: Count = 0
    """The position of the last earlier record that is not routine."""


def apply_action(control: ControlState, admin_action: AdminAction) -> ControlState:
    """The state after `admin_action`; the same object if it changes nothing."""
    update = _effect(control, admin_action, control.position + 1)
    if all(getattr(control, field) == value for field, value in update.items()):
        return control
    return control.model_copy(update=update | {"position": control.position + 1})


def _effect(control: ControlState, admin_action: AdminAction, position: int) -> dict[str, Any]:
    name = admin_action.name
    reopened: dict[str, Any] = {"end": None, "sealed": ()}
    match admin_action.action:
        case "pause":
            return {"paused": tuple(sorted({*control.paused, name}))}
        case "resume":
            paused = tuple(other for other in control.paused if other != name)
            return {"paused": paused, "quarantined": _without(control.quarantined, name)}
        case "quarantine":
            return {"quarantined": {name: admin_action.reason} | control.quarantined}
        case "weight":
            if admin_action.weight is None or not math.isfinite(admin_action.weight) or admin_action.weight < 0:
                raise UsageError(f"a weight must be a finite number, 0 or more, not {admin_action.weight}")
            return {
                "weights": _without(control.weights, name)
                | ({} if admin_action.weight == 1 else {name: admin_action.weight})
            }
        case "set":
            settings = control.settings.changed(admin_action.settings)
            old, new = control.settings.total_tokens, settings.total_tokens
            raised = new != old and (new is None or new > max(old or 0, admin_action.tokens))
            return {"settings": settings} | (reopened if raised else {})
        case "tune":
            tunes = control.settings.auto_sync_every and admin_action.settings["sync_every"] > (
                control.settings.overlap or 0
            )
            return {"settings": control.settings.model_copy(update=admin_action.settings)} if tunes else {}
        case "start":
            return {"started": True}
        case "stop":
            return {"end": control.end or End(reason="stopped", position=position)}
        case "budget":
            current = admin_action.since == control.generation
            spent = admin_action.tokens >= (control.settings.total_tokens or math.inf)
            return {"end": control.end or End(reason="budget", position=position)} if current and spent else {}
        case "data":
            current = admin_action.since == control.generation
            return {"end": control.end or End(reason="data", position=position)} if current else {}
        case "seal":
            current = control.end is not None and control.end.position == admin_action.since
            is_new = admin_action.fragment not in control.sealed
            return {"sealed": (*control.sealed, admin_action.fragment)} if current and is_new else {}
        case "floor":
            asked = admin_action.floors.items()
            floors = {index: max(floor, control.floors.get(index, 0)) for index, floor in asked}
            pins = {name: _rebased(pin, admin_action.snapshots) for name, pin in control.checkpoints.items()}
            return {"floors": control.floors | floors, "checkpoints": pins}
        case "checkpoint":
            return _pinned(control, admin_action)
        case "fork":
            return {"position": position}  # it changes nothing else, and is there for the audit
        case "unpin":
            return {"checkpoints": _without(control.checkpoints, name)}
        case "rollback":
            return {"generation": position, "rollback": control.checkpoint(name)} | reopened


def _pinned(control: ControlState, admin_action: AdminAction) -> dict[str, Any]:
    name, new, last = admin_action.name, admin_action.checkpoint, control.last_automatic
    assert new is not None
    old = control.checkpoints.get(name)
    if old and old.automatic and not new.automatic:  # a person has named it
        return {"checkpoints": control.checkpoints | {name: old.model_copy(update={"automatic": False})}}
    # Clean-up records a floor, then deletes below it. Both go through this chain, so either the pin comes
    # first and clean-up spares it, or the floor comes first and the pin is not taken.
    if any(base < control.floors.get(index, 0) for index, base in enumerate(new.snapshots)):
        return {}
    if not new.automatic:
        return {"checkpoints": {name: new} | control.checkpoints}
    if last and last.end == admin_action.since and sum(last.versions) >= sum(new.versions):  # a rival was first
        return {}
    kept = {n: one for n, one in control.checkpoints.items() if not (one.automatic and n in admin_action.replaces)}
    mark = AutomaticMark(
        versions=new.versions, tokens=new.tokens, generation=control.generation, end=admin_action.since
    )
    return {"checkpoints": {name: new} | kept, "last_automatic": mark}


def _rebased(pin: Checkpoint, snapshots: dict[int, tuple[int, ...]]) -> Checkpoint:
    if not snapshots:
        return pin
    places = enumerate(zip(pin.snapshots, pin.versions, strict=True))
    bases = tuple(version if version in snapshots.get(index, ()) else base for index, (base, version) in places)
    return pin.model_copy(update={"snapshots": bases})


def _without(mapping: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}
