"""Sending a run's past to a tracker, and then what follows."""

import fcntl
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from pydantic import TypeAdapter, ValidationError

from farflung.ledger.journal.curves import in_order, join_curves
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import ConflictError, UnavailableError
from farflung.schema.journal import RUN, Event
from farflung_services.status.past import Cursor, Past
from farflung_services.trackers.interface import Mark, Point, Tracker

log = logging.getLogger(__name__)

LOOK_EVERY_S = 5.0
MOST_POINTS = 20_000
KEPT_MARKS = 64
_MARKS = TypeAdapter(list[Mark])


class Sender:
    """It keeps several marks, since a tracker that sends in the background can be behind the last of them."""

    def __init__(self, ledger: Ledger, tracker: Tracker) -> None:
        self._ledger, self._tracker = ledger, tracker
        self.points = self.events = 0
        self._was_finished: bool | None = None

    def _load_marks(self) -> list[Mark]:
        marks = []
        with suppress(FileNotFoundError, ValidationError):
            marks = _MARKS.validate_json(self._tracker.marks_file.read_bytes())
        return [mark for mark in marks if self._tracker.holds(mark)] or [Mark()]

    def follow(self, stopped: Callable[[], bool]) -> bool:
        """Returns whether the run has finished."""
        file = self._tracker.marks_file
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_suffix(".lock").open("w") as lock, closing(Past(self._ledger)) as past:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError(
                    f"another `farflung track` is sending this run to {self._tracker.address}"
                ) from None
            self._marks, away = self._load_marks(), False
            while not stopped():
                try:
                    settled = self._has_settled()  # first, so that nothing comes between the last look and the end
                    self._send_news(past, stopped)
                    if settled:
                        return not stopped()
                    away = False
                except UnavailableError as error:
                    if not away:
                        log.warning("%s. Waiting for it", error)
                    away = True
                until = time.monotonic() + LOOK_EVERY_S
                while time.monotonic() < until and not stopped():
                    time.sleep(0.1)
        return False

    def _has_settled(self) -> bool:
        """A run that finishes while we watch gets one more look, for its processes' last words."""
        self._ledger.fence.check()
        genesis = self._ledger.genesis()
        finished = self._ledger.control().finished(len(genesis.hashes) if genesis else 0)
        before, self._was_finished = self._was_finished, finished
        return finished and before is not False

    def _send_news(self, past: Past, stopped: Callable[[], bool]) -> None:
        mark = self._marks[-1].model_copy(deep=True)
        draft = self._tracker.marks_file.with_suffix(".draft")
        for points, events in _chunks(past, mark.cursor):
            self._tracker.send(mark, sorted(points), in_order(events))
            self._marks = [*self._marks[1 - KEPT_MARKS :], mark.model_copy(deep=True)]
            draft.write_bytes(_MARKS.dump_json(self._marks))
            draft.replace(self._tracker.marks_file)
            self.points += len(points)
            self.events += len(events)
            if stopped():
                return


def _chunks(past: Past, cursor: Cursor) -> Iterator[tuple[list[Point], list[Event]]]:
    points: list[Point] = []
    events: list[Event] = []
    lineage = past.lineage()
    for batch in past.batches(cursor):
        events += batch.events
        for (name, source), rows in join_curves(batch.series).items():
            tag = name if source == RUN else f"{name}/{source}"
            for (when, tokens, value), is_held in zip(rows.tolist(), lineage.holds(rows), strict=True):
                points.append(Point(when, round(tokens), tag if is_held else f"undone/{tag}", value))
        if len(points) >= MOST_POINTS:
            yield points, events
            points, events = [], []
    if points or events:
        yield points, events
