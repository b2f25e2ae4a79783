"""What the journal says of learners and admin actions. Heartbeats go in, and figures and events come out."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from farflung.protocol.liveness import presence
from farflung.schema.control import AdminRecord
from farflung.schema.journal import RUN, Cause, Event, Members, source_of
from farflung.schema.messages import Heartbeat
from farflung.schema.settings import Settings

KEPT_MEMBERS = 1024
_ADMIN = {
    "pause": ("paused", "{name} was paused"),
    "resume": ("resumed", "{name} was resumed"),
    "quarantine": ("quarantined", "{name} was quarantined"),
    "weight": ("weight", "{name} was given weight {weight:g}"),
    "set": ("setting", "settings changed: {settings}"),
    "tune": ("setting", "H was tuned"),
    "fork": ("forked", "the run was forked"),
    "start": ("started", "the run started"),
    "stop": ("ended", "the run was stopped"),
    "data": ("ended", "the run used its data up"),
    "budget": ("ended", "the run reached its end"),
    "checkpoint": ("checkpoint", "checkpoint {name} was pinned"),
    "unpin": ("unpinned", "checkpoint {name} was unpinned"),
    "rollback": ("rollback", "the run was rolled back to checkpoint {name}"),
}
_OF_A_LEARNER = ("pause", "resume", "quarantine", "weight")


class News(NamedTuple):
    kind: str
    message: str
    learner: str | None = None
    cause: Cause | None = None
    """Of a stop, as far as the heartbeats show it."""
    incarnation: int = 0


def admin_event(record: AdminRecord) -> Event:
    action = record.admin_action
    kind, template = _ADMIN.get(action.action, (action.action, "the run reached its end"))
    settings = ", ".join(f"{key}={value}" for key, value in action.settings.items())
    message = template.format(name=action.name, weight=action.weight or 0.0, settings=settings)
    message += f" ({action.reason})" if action.reason else f" by {record.author}"
    checkpoint = action.checkpoint or (record.control.rollback if action.action == "rollback" else None)
    return Event(
        time=record.time,
        kind=kind,
        message=message[:1000],
        learner=action.name if action.action in _OF_A_LEARNER else None,
        tokens=checkpoint.tokens if checkpoint else action.tokens or None,
    )


PARTINGS: dict[Cause | None, str] = {"finished": "finished and left", "preempted": "was preempted, and left"}


def parting(goodbye: Heartbeat) -> Cause:
    return "preempted" if goodbye.phase == "preempted" else "finished"


class Chronicle:
    """`members` is how the journal last saw the learners, so that a new synchronizer repeats no event."""

    def __init__(self, members: Members) -> None:
        self.members = dict(members)
        self._faults: set[tuple[str, str]] = set()
        self._moved: dict[str, tuple[int, float, int, int]] = {}
        """Each learner's incarnation, its own clock, and its bytes up and down, when it was last sampled."""

    def news(self, heard: Sequence[tuple[float, Heartbeat]], settings: Settings, settled: bool) -> Iterator[News]:
        """Once `settled`, we have listened for so long that a learner whom we have not heard is lost."""
        now = {beat.learner: (beat.incarnation, str(presence(beat, age_s, settings))) for age_s, beat in heard}
        beats = {beat.learner: beat for _, beat in heard}
        if settled:
            now |= {n: (i, "lost") for n, (i, state) in self.members.items() if n not in now and state != "left"}
        for name, (incarnation, state) in sorted(now.items()):
            known, before = self.members.get(name, (0, ""))
            if incarnation > known:
                if before in ("present", "stalled"):
                    yield News("lost", f"{name} ended without leaving", name, "lost", known)
                yield News("joined", f"{name} joined" + " again" * (incarnation > 1), name)
                known, before = incarnation, "present"
            if incarnation == known:
                if state != before:
                    kind, what = _CHANGES[state]
                    cause = parting(beats[name]) if state == "left" else "lost" if state == "lost" else None
                    yield News(kind, f"{name} {PARTINGS.get(cause, what)}", name, cause, incarnation)
                self.members.pop(name, None)
                self.members[name] = (incarnation, state)
        self.members = dict(list(self.members.items())[-KEPT_MEMBERS:])
        faults = {(beat.learner, fault.duty): fault.message for _, beat in heard for fault in beat.faults}
        for name, duty in sorted(faults.keys() - self._faults):
            yield News("problem", f"{name} has a problem ({duty}): {faults[name, duty]}", name)
        self._faults = set(faults)

    def figures(self, heard: Sequence[tuple[float, Heartbeat]], settings: Settings) -> Iterator[tuple[str, str, float]]:
        """A source, a name and a value, for each learner that is training, and then for the run."""
        active = [b for age_s, b in heard if b.state == "active" and presence(b, age_s, settings) == "present"]
        moved, self._moved = self._moved, {}
        own = [dict(self._figures(beat, moved)) for beat in active]
        for beat, figures in zip(active, own, strict=True):
            yield from ((source_of(beat.learner), name, value) for name, value in figures.items())
        for name in ("loss", "tokens_per_s", "bytes_up_per_s", "bytes_down_per_s"):
            if values := [figures[name] for figures in own if name in figures]:
                yield RUN, name, fmean(values) if name == "loss" else sum(values)
        if (useful := _useful(active)) is not None:
            yield RUN, "useful", useful
        if heard:
            yield RUN, "learners", len(active)

    def _figures(self, beat: Heartbeat, moved: dict[str, tuple[int, float, int, int]]) -> Iterator[tuple[str, float]]:
        totals = beat.totals
        now = (beat.incarnation, totals.elapsed_s, totals.bytes_up + totals.bytes_saved, totals.bytes_down)
        before = moved.get(beat.learner, now)
        self._moved[beat.learner] = now
        if before[0] == now[0] and (seconds := now[1] - before[1]) > 0:
            yield "bytes_up_per_s", (now[2] - before[2]) / seconds
            yield "bytes_down_per_s", (now[3] - before[3]) / seconds
        if beat.loss is not None:
            yield "loss", beat.loss
        if beat.tokens_per_s:
            yield "tokens_per_s", beat.tokens_per_s
        if (useful := _useful([beat])) is not None:
            yield "useful", useful


_CHANGES = {
    "left": ("left", "left"),
    "lost": ("lost", "went silent"),
    "stalled": ("stalled", "stopped calling run.step"),
    "present": ("returned", "is back"),
}


def _useful(heartbeats: Sequence[Heartbeat]) -> float | None:
    merged = sum(beat.totals.merged_tokens for beat in heartbeats)
    settled = merged + sum(sum(beat.totals.lost_tokens.values()) for beat in heartbeats)
    return merged / settled if settled else None
