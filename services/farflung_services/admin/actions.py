"""An operator's actions. Each is written to the store first; the bus only hastens the news."""

from collections.abc import Mapping
from typing import Any

from farflung.core import keys
from farflung.core.control import Change, Control, amend
from farflung.core.errors import FarflungError, NotFoundError, UsageError
from farflung.core.messages import Amended
from farflung.core.wire import check_name
from farflung.ledger.ledger import Ledger
from farflung.ledger.pins import pin
from farflung_services.admin.models import Receipt
from farflung_services.admin.observer import Heard, Observer
from farflung_services.admin.status import build_status

_OBSTACLES = ("quorum_unreachable", "no_synchronizer")


def require_learner(ledger: Ledger, name: str) -> None:
    try:
        known = ledger.store.exists(keys.claim(check_name(name, "learner name"), 1))
    except UsageError:
        known = False
    if not known:
        raise NotFoundError(f"no learner named {name!r} has joined this run; `farflung status` lists them")


class Operator:
    def __init__(self, observer: Observer, author: str) -> None:
        self._observer, self._ledger, self._author = observer, observer.ledger, author

    def pause(self, name: str) -> Receipt:
        require_learner(self._ledger, name)
        return self._apply(Change(action="pause", name=name), f"{name} is paused")

    def resume(self, name: str) -> Receipt:
        require_learner(self._ledger, name)
        return self._apply(Change(action="resume", name=name), f"{name} is resumed")

    def weight(self, name: str, weight: float) -> Receipt:
        require_learner(self._ledger, name)
        return self._apply(Change(action="weight", name=name, weight=weight), f"{name} has weight {weight:g}")

    def set(self, values: Mapping[str, Any]) -> Receipt:
        if not values:
            raise UsageError("no setting is given; name at least one, such as quorum")
        updated = self._ledger.control().settings.changed(values)
        parsed = {key: getattr(updated, key) for key in values}
        message = ", ".join(f"{key} is {value}" for key, value in parsed.items())
        return self._apply(Change(action="set", settings=parsed), message)

    def stop(self) -> Receipt:
        return self._apply(Change(action="stop"), "the run ends after one last round of each fragment")

    def checkpoint(self, name: str) -> Receipt:
        is_new = name not in self._ledger.control().checkpoints
        control = pin(self._ledger, name, self._author)
        pinned = control.checkpoint(name)
        message = f"checkpoint {name} holds versions {', '.join(map(str, pinned.versions))} ({pinned.tokens:,} tokens)"
        if not is_new:
            message += "; it was pinned earlier, and stays as it is"
        return self._receipt(control, is_new, message)

    def unpin(self, name: str) -> Receipt:
        check_name(name, "checkpoint name")
        return self._apply(Change(action="unpin", name=name), f"no checkpoint is named {name} now")

    def rollback(self, name: str) -> Receipt:
        return self._apply(Change(action="rollback", name=name), f"the run returns to checkpoint {name}")

    def _apply(self, change: Change, message: str) -> Receipt:
        before = self._ledger.control()
        if amend(before, change) is before:
            return self._receipt(before, False, message)
        return self._receipt(self._ledger.amend(change, self._author), True, message)

    def _receipt(self, control: Control, changed: bool, message: str) -> Receipt:
        """The action already holds, so nothing that goes wrong from here on may look like its failure."""
        warnings, heard = [], None
        try:
            if self._observer.channel:
                self._observer.channel.announce(Amended(position=control.position))
        except FarflungError as error:
            warnings.append(f"{error}. The action is in the store, where everyone will find it")
            heard = Heard("unreachable", str(error))
        try:
            status = build_status(self._observer.observe(heard))
            warnings += [alert.message for alert in status.warnings if alert.code in _OBSTACLES]
        except FarflungError as error:
            warnings.append(f"the action is in the store, but its effect on the quorum is unknown: {error}")
        return Receipt(message=message, changed=changed, position=control.position, warnings=tuple(warnings))
