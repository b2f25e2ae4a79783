"""Whose lease may be taken back. A wrong answer costs repeated examples, and never a missed one."""

from collections.abc import Iterable
from typing import NamedTuple

from farflung.protocol.liveness import presence
from farflung.schema.control import ControlState
from farflung.schema.data import DataState
from farflung.schema.messages import Heartbeat


class Absent(NamedTuple):
    lost: frozenset[str] = frozenset()
    idle: frozenset[str] = frozenset()
    """Paused or stalled. They keep their leases until there is no other data."""


class Absence:
    """A holder must look absent for half a timeout on our own clock, without writing to the chain.

    So a Redis that has just come back empty, or with old heartbeats, takes nobody's lease.
    """

    def __init__(self) -> None:
        self._since: dict[tuple[str, int, bool], float] = {}

    def judge(
        self, state: DataState, board: Iterable[tuple[float, Heartbeat]] | None, control: ControlState, now: float
    ) -> Absent:
        """`board` holds the last heartbeats with their ages, and is None if Redis is away."""
        seen = {beat.learner: presence(beat, age_s, control.settings) for age_s, beat in board or ()}
        suspects = [
            (name, lease.written, seen.get(name, "lost") in ("lost", "left"))
            for name, lease in state.leases.items()
            if board is not None and (seen.get(name) != "present" or control.holds(name))
        ]
        self._since = {suspect: self._since.get(suspect, now) for suspect in suspects}
        sure = [suspect for suspect, at in self._since.items() if now - at >= control.settings.learner_timeout_s / 2]
        return Absent(*(frozenset(name for name, _, lost in sure if lost is kind) for kind in (True, False)))
