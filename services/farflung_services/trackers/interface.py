"""What sending a run needs of a tracker."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from farflung.ledger.ledger import Ledger
from farflung.schema.journal import Event
from farflung.schema.wire import digest
from farflung_services.local.folders import state_folder


class Point(NamedTuple):
    time: float
    tokens: int
    tag: str
    """The curve's name, and unless it is the whole run's, a slash and its source."""
    value: float


class Tracker(ABC):
    """A position says how much it holds, in a unit of its own."""

    address: str
    """For a person."""
    marks_file: Path
    held: int | None = None
    """Its position when it was opened, if it can tell."""

    @abstractmethod
    def __init__(self, place: str, ledger: Ledger) -> None: ...

    @abstractmethod
    def send(self, position: int, points: Sequence[Point], events: Sequence[Event]) -> int:
        """Returns the next position. If it holds more than `position` already, nothing may end up twice in it."""

    @abstractmethod
    def close(self, finished: bool) -> None: ...


def own_marks_file(*identity: object) -> Path:
    return state_folder() / "trackers" / f"{digest(repr(identity).encode())}.json"


def title(ledger: Ledger) -> str:
    return Path(ledger.store.url).name
