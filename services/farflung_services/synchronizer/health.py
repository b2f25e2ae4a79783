"""What is failing in a synchronizer, and so whether it should leave its fragments to the others."""

import logging
from dataclasses import dataclass
from typing import Literal

from farflung.schema.errors import AccessError

log = logging.getLogger(__name__)

Duty = Literal["poll", "lease", "listen", "write", "record", "read", "fetch", "snapshot", "clean-up"]
_ESSENTIAL: tuple[Duty, ...] = ("poll", "lease", "listen", "write", "record", "read", "fetch")
_MAINTENANCE: tuple[Duty, ...] = ("snapshot", "clean-up")
_FORGIVEN = {"listen": 6, "write": 1, "record": 1, "read": 1}
"""Failures in a row that are no problem yet, as handing fragments over takes longer than trying again."""
FIRST_REST_S = 4.0
LONGEST_REST_S = 600.0


@dataclass(frozen=True)
class _Failure:
    message: str
    count: int
    at: float
    standing: bool


class Health:
    """Each duty is reported by the threads that do it, and every report replaces a whole entry."""

    def __init__(self) -> None:
        self._failures: dict[Duty, _Failure] = {}

    def failed(self, duty: Duty, error: object, now: float) -> None:
        before = self._failures.get(duty)
        count = before.count + 1 if before else 1
        standing = count > _FORGIVEN.get(duty, 0) or isinstance(error, AccessError)
        if standing and not (before and before.standing):
            meanwhile = "Another synchronizer takes over, if there is one" if duty in _ESSENTIAL else "Trying again"
            log.warning("%s. %s", error, meanwhile)
        self._failures[duty] = _Failure(str(error), count, now, standing)

    def worked(self, duty: Duty) -> None:
        if (before := self._failures.pop(duty, None)) and before.standing:
            log.warning("%s works again", _NAMES[duty])

    def forget(self, duty: Duty) -> None:
        self._failures.pop(duty, None)

    def rested(self, duty: Duty, now: float) -> bool:
        """Whether to try a duty again that only the owner of a fragment can try. The rest doubles with each failure."""
        failure = self._failures.get(duty)
        if failure is None or not failure.standing:
            return False
        return now - failure.at > min(LONGEST_REST_S, FIRST_REST_S * 2 ** min(failure.count - 1, 16))

    def put_on_probation(self, duty: Duty) -> None:
        if failure := self._failures.get(duty):
            self._failures[duty] = _Failure(failure.message, failure.count, failure.at, standing=False)

    @property
    def problem(self) -> str:
        return self._first(_ESSENTIAL)

    @property
    def maintenance_problem(self) -> str:
        return self._first(_MAINTENANCE)

    def _first(self, duties: tuple[Duty, ...]) -> str:
        failures = (self._failures.get(duty) for duty in duties)
        return next((failure.message for failure in failures if failure and failure.standing), "")


_NAMES: dict[Duty, str] = {
    "poll": "the store",
    "lease": "Redis",
    "listen": "listening to Redis",
    "write": "committing",
    "record": "writing admin records",
    "read": "loading fragments",
    "fetch": "reading contributions",
    "snapshot": "writing snapshots",
    "clean-up": "clean-up",
}
