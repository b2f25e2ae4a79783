"""An operator's actions. Each is written to the store first; the bus only hastens the news."""

from collections.abc import Mapping
from typing import Any

from farflung.ledger.checkpoints import pin, published_work, require_readable
from farflung.ledger.journal.scores import resolve
from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.control import AdminAction, ControlState, apply_action
from farflung.schema.errors import ConflictError, FarflungError, NotFoundError, UsageError
from farflung.schema.messages import ActionRecorded
from farflung.schema.wire import check_name
from farflung_services.status.models import Receipt
from farflung_services.status.observer import Observer
from farflung_services.status.view import build_status

HEAVIEST = 1_000_000
_OBSTACLES = ("quorum_unreachable", "no_synchronizer")
_REOPENING = "a rollback or a higher total_tokens reopens it"
_FOR_TRAINING = ("resume", "weight", "set")


def require_learner(ledger: Ledger, name: str) -> None:
    try:
        known = ledger.store.exists(keys.claim(check_name(name, "learner name"), 1))
    except UsageError:
        known = False
    if not known:
        raise NotFoundError(f"no learner named {name!r} has joined this run; `farflung status` lists them")


def check_weight(weight: object) -> object:
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight <= HEAVIEST:
        raise UsageError(
            f"a weight must be a finite number, 0 or more and at most {HEAVIEST:,}, such as 0.5; not {weight!r:.40}"
        )
    return weight


class Operator:
    def __init__(self, observer: Observer, author: str) -> None:
        self._observer, self._ledger, self._author = observer, observer.ledger, author

    def pause(self, name: str) -> Receipt:
        require_learner(self._ledger, name)
        if self._finished(self._ledger.control()):
            raise ConflictError(f"the run has finished, so there is nothing to pause; {_REOPENING}")
        return self._apply(AdminAction(action="pause", name=name), f"{name} is paused")

    def resume(self, name: str) -> Receipt:
        require_learner(self._ledger, name)
        return self._apply(AdminAction(action="resume", name=name), f"{name} is resumed")

    def weight(self, name: str, weight: float) -> Receipt:
        require_learner(self._ledger, name)
        check_weight(weight)
        return self._apply(AdminAction(action="weight", name=name, weight=weight), f"{name} has weight {weight:g}")

    def set(self, values: Mapping[str, Any]) -> Receipt:
        if not values:
            raise UsageError("no setting is given; name at least one, such as quorum")
        updated = self._ledger.control().settings.changed(values)
        parsed = {key: getattr(updated, key) for key in values}
        if "sync_every" in parsed and updated.auto_sync_every and "auto_sync_every" not in parsed:
            parsed["sync_every"] = "auto"
        message = ", ".join(f"{key} is {value}" for key, value in parsed.items())
        tokens = published_work(self._ledger).tokens if "total_tokens" in parsed else 0
        return self._apply(AdminAction(action="set", settings=parsed, tokens=tokens), message)

    def stop(self) -> Receipt:
        if self._finished(control := self._ledger.control()):
            return self._receipt(control, False, "the run had already finished")
        return self._apply(AdminAction(action="stop"), "the run ends after one last round of each fragment")

    def checkpoint(self, name: str) -> Receipt:
        name = resolve(self._ledger, name)
        is_new = name not in self._ledger.control().checkpoints
        control = pin(self._ledger, name, self._author)
        pinned = control.checkpoint(name)
        message = f"checkpoint {name} holds versions {', '.join(map(str, pinned.versions))} ({pinned.tokens:,} tokens)"
        if not is_new:
            message += "; it was pinned earlier, and stays as it is"
        return self._receipt(control, is_new, message)

    def unpin(self, name: str) -> Receipt:
        name = check_name(resolve(self._ledger, name), "checkpoint name")
        return self._apply(AdminAction(action="unpin", name=name), f"no checkpoint is named {name} now")

    def rollback(self, name: str) -> Receipt:
        name = self._ledger.control().checkpoint(resolve(self._ledger, name)).name
        require_readable(self._ledger, name)
        return self._apply(AdminAction(action="rollback", name=name), f"the run returns to checkpoint {name}")

    def _finished(self, control: ControlState) -> bool:
        genesis = control.end and self._ledger.genesis()
        return control.finished(len(genesis.hashes) if genesis else 0)

    def _apply(self, admin_action: AdminAction, message: str) -> Receipt:
        before = self._ledger.control()
        if apply_action(before, admin_action) is before:
            return self._receipt(before, False, message)
        was_finished, after = self._finished(before), self._ledger.record_action(admin_action, self._author)
        if before.end and not after.end and was_finished:
            message += "; this reopens the finished run, so start its synchronizer and learners again"
        elif before.end and not after.end:
            message += "; this reopens the run, which was stopping"
        elif was_finished and admin_action.action in _FOR_TRAINING:
            return self._receipt(after, True, message, f"the run has finished, so this waits until {_REOPENING}")
        return self._receipt(after, True, message)

    def _receipt(self, control: ControlState, changed: bool, message: str, *cautions: str) -> Receipt:
        """The action already holds, so nothing that goes wrong from here on may look like its failure."""
        warnings = list(cautions)
        try:
            if self._observer.channel:
                self._observer.channel.announce(ActionRecorded(position=control.position))
        except FarflungError as error:
            warnings.append(f"{error}. The action is in the store, where everyone will find it")
        try:
            status = build_status(self._observer.observe())
            warnings += [alert.message for alert in status.warnings if alert.code in _OBSTACLES]
        except FarflungError as error:
            warnings.append(f"the action is in the store, but its effect on the quorum is unknown: {error}")
        return Receipt(message=message, changed=changed, position=control.position, warnings=tuple(warnings))
