"""Automatic checkpoints: when one is due, and which of the earlier ones make room for it."""

from collections.abc import Iterable

from farflung.ledger.checkpoints import published_work, sound_checkpoint
from farflung.ledger.journal.pages import Journal
from farflung.ledger.journal.scores import contenders
from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.control import AdminAction, Checkpoint, ControlState
from farflung.schema.errors import UnavailableError

AUTO_S = 3600.0
_FIRST_LOOK_S = 60.0
_LAST_TRIES = 3


def to_drop(earlier: Iterable[Checkpoint], new: Checkpoint, keep: int, spread: bool) -> tuple[str, ...]:
    """The oldest. Or, with `spread`, those that leave the smallest gaps for their ages.

    A divergence may be noticed after an hour or after a weekend. Gaps that grow with age leave a checkpoint from
    before it either way. Versions measure the age, since unlike tokens they do not fall at a rollback.
    """
    automatic = sorted((one for one in earlier if one.automatic), key=lambda one: sum(one.versions))
    dropped = [one for one in automatic if one.versions == new.versions]
    kept = [one for one in automatic if one.versions != new.versions]
    while len(kept) >= keep:
        ages = [sum(new.versions), *(sum(new.versions) - sum(one.versions) for one in kept), 0]
        gaps = [(ages[n] - ages[n + 2]) / max(1, ages[n + 1]) for n in range(len(kept))]
        dropped.append(kept.pop(gaps.index(min(gaps)) if spread else 0))
    return tuple(one.name for one in dropped)


class AutomaticCheckpoints:
    """For one thread at a time. It makes no request while nothing can be due."""

    def __init__(self, ledger: Ledger, author: str) -> None:
        self._ledger, self._author = ledger, author
        self._look_at = ledger.runtime.now() + _FIRST_LOOK_S
        self._settled = 0
        """The newest version of fragment 0 that is known to need no checkpoint."""

    def on_the_way(self, control: ControlState, version: int) -> None:
        """`version` is the newest of fragment 0."""
        every = control.settings.checkpoint_every_tokens
        if every is None or control.end or version == self._settled:
            return
        if every == "auto" and self._ledger.runtime.now() < self._look_at:
            return
        control = self._ledger.control()
        if self._ledger.require_commit(0, version).generation == control.generation and not control.end:
            due = self._hour_is_up(control, version) if every == "auto" else self._passed(control, every)
            if due and not self._pin(control, "one an hour" if every == "auto" else f"one every {every:,} tokens"):
                return
        self._settled = version

    def at_the_end(self) -> None:
        """Of the last versions. It comes before the last seal, so a run that is finished has it."""
        for _ in range(_LAST_TRIES):
            control = self._ledger.control()
            if control.end is None or control.settings.checkpoint_every_tokens is None:
                return
            last, versions = control.last_automatic, tuple(head.version for head in self._ledger.heads(readable=True))
            if last and (last.end, last.versions) == (control.end.position, versions):
                return
            if self._pin(control, "the run has finished"):
                return
        raise UnavailableError("clean-up kept overtaking the end's checkpoint")

    def _passed(self, control: ControlState, every: int) -> bool:
        last, since = control.last_automatic, self._ledger.require_genesis().work.tokens
        if last and last.generation == control.generation:
            since = last.tokens
        elif control.rollback:
            since = control.rollback.tokens
        return published_work(self._ledger).tokens // every > since // every

    def _hour_is_up(self, control: ControlState, version: int) -> bool:
        """By the store's clock, which outlasts every synchronizer."""
        first = max(1, control.last_automatic.versions[0] if control.last_automatic else 0)
        then, now = (self._ledger.store.stamp(keys.commit(0, number)).time for number in (first, version))
        self._look_at = self._ledger.runtime.now() + min(AUTO_S, AUTO_S - (now - then))
        return now - then >= AUTO_S

    def _pin(self, control: ControlState, why: str) -> bool:
        settings, end = control.settings, control.end.position if control.end else 0
        if any(head.generation < control.generation for head in self._ledger.heads(readable=True)):
            return False  # a rollback is under way
        if not (found := sound_checkpoint(self._ledger, control, "")):
            return False
        name = stem = f"{'end' if end else 'auto'}-{found.tokens}"
        number = 1
        while name in control.checkpoints:  # a rollback can bring a count round again
            number += 1
            name = f"{stem}-{number}"
        new = found.model_copy(update={"name": name, "automatic": True})
        spread = settings.checkpoint_every_tokens == "auto"
        best = contenders(control.checkpoints.values(), Journal(self._ledger).scores()).values()
        others = [one for one in control.checkpoints.values() if one.name not in best or one.versions == new.versions]
        replaces = to_drop(others, new, settings.keep_checkpoints, spread)
        reason = why + (f"; it replaces {', '.join(replaces)}" if replaces else "")
        action = AdminAction(
            action="checkpoint", name=name, checkpoint=new, replaces=replaces, since=end, reason=reason
        )
        return self._ledger.record_action(action, self._author).last_automatic != control.last_automatic
