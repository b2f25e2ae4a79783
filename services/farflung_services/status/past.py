"""What has happened in a run, from its store alone: curves, events and traffic."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from farflung.ledger.journal.curves import Curves, in_order, join_curves, thin, whole
from farflung.ledger.journal.pages import Journal, Place, children, covering, unseen
from farflung.ledger.ledger import Ledger
from farflung.ledger.lineage import Lineage, read_lineage
from farflung.schema.journal import FAN_OUT, Batch, Event, Role, Scores, Summary, Traffic

READERS = 16
MOST_PAGES = 56
"""That one view is drawn from, however long the run."""
POINTS = 1000
NEVER = 1e11


@dataclass
class Cursor:
    """How far `Past.batches` has come."""

    page: int = 0
    serials: dict[str, int] = field(default_factory=dict)
    audited: int = 0


@dataclass(frozen=True)
class View:
    curves: Curves
    events: list[Event]
    all_events: int
    """In the pages that the view is drawn from. `events` has fewer if there are very many."""


class Past:
    """Safe to share between threads. It keeps a bounded number of pages, which never change."""

    def __init__(self, ledger: Ledger, parallel: bool = True) -> None:
        self._ledger, self._pool = ledger, ThreadPoolExecutor(READERS, thread_name_prefix="farflung-past")
        self._map: Callable[..., Iterator[Any]] = self._pool.map if parallel else map
        self._journal = Journal(ledger, self._map)
        self._lineage_of = lru_cache(1)(partial(read_lineage, ledger))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def lineage(self) -> Lineage:
        return self._lineage_of(self._ledger.control().generation)

    def scores(self) -> Scores:
        return self._journal.scores()

    def _tail(self) -> tuple[int, Summary]:
        """How many pages there are, and what is in none of them yet."""
        waiting, length = self._journal.inbox(), self._journal.length()
        last, now = self._journal.last_page(length), self._ledger.runtime.wall()
        admin = _admin_batch(self._journal.admin_events(last.audited)[0], now)
        return length, whole([*unseen(waiting, last.serials), admin], now)

    def view(self, since: float = 0.0, until: float = NEVER, points: int = POINTS, undone: bool = False) -> View:
        """The narrower the span of Unix time, the finer its pages. `undone` adds what is not in the model's lineage."""
        length, tail = self._tail()
        pages = self._read(covering(length), since, until)
        while coarse := sorted((place for place in pages if place[0]), reverse=True):
            if not (opened := coarse[: (MOST_PAGES - len(pages)) // (FAN_OUT - 1)]):
                break
            kept = {place: page for place, page in pages.items() if place not in opened}
            pages = kept | self._read([child for place in opened for child in children(place)], since, until)
        parts = [*pages.values(), tail]
        curves = join_curves(series for part in parts for series in part.series)
        if not undone:
            lineage = self.lineage()
            curves = {key: rows[lineage.holds(rows)] for key, rows in curves.items()}
        inside = {key: rows[(since <= rows[:, 0]) & (rows[:, 0] <= until)] for key, rows in sorted(curves.items())}
        return View(
            {key: thin(rows, points) for key, rows in inside.items() if len(rows)},
            in_order(event for part in parts for event in part.events if since <= event.time <= until),
            sum(part.all_events for part in parts),
        )

    def _read(self, places: list[Place], since: float, until: float) -> dict[Place, Summary]:
        pages = zip(places, self._map(self._journal.summary, places), strict=True)
        return {place: page for place, page in pages if page.began <= until and since <= page.ended}

    def curves(self, since: float = 0.0, until: float = NEVER) -> Curves:
        """By name and source, rows of time, tokens and value."""
        return self.view(since, until).curves

    def events(self) -> list[Event]:
        """All of them, oldest first."""
        length, tail = self._tail()
        events, places = list(tail.events), covering(length)
        while places:
            pages = self._read(places, 0.0, NEVER)
            cut = [place for place, page in pages.items() if page.all_events > len(page.events)]
            events += [event for place, page in pages.items() if place not in cut for event in page.events]
            places = [child for place in cut for child in children(place)]
        return in_order(events)

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        """All that is stored beyond the cursor, unthinned. The cursor follows, so no later call repeats a batch."""
        waiting, length = self._journal.inbox(), self._journal.length()
        for first in range(cursor.page + 1, length + 1, 4 * READERS):
            for page in self._map(self._journal.page, range(first, min(length + 1, first + 4 * READERS))):
                yield from _advance(
                    cursor, [batch for batch in page.batches if batch.writer in page.serials] if page else []
                )
                cursor.page += 1  # only now, since the reader may stop within a page
        yield from _advance(cursor, [batch for batch in waiting.values() if batch])
        events, cursor.audited = self._journal.admin_events(cursor.audited)
        if events:
            yield _admin_batch(events, events[-1].time)

    def traffic(self) -> dict[Role, Traffic]:
        """By who caused it. A process that was killed leaves out its last minute."""
        waiting, last = self._journal.inbox(), self._journal.last_page(self._journal.length())
        traffic = dict(last.traffic)
        for batch in unseen(waiting, last.serials):
            traffic[batch.role] = traffic.get(batch.role, Traffic()) + batch.traffic
        return traffic


def _advance(cursor: Cursor, batches: list[Batch]) -> Iterator[Batch]:
    for batch in batches:
        if batch.serial > cursor.serials.get(batch.writer, 0):
            cursor.serials[batch.writer] = batch.serial
            yield batch


def _admin_batch(events: list[Event], time: float) -> Batch:
    return Batch(writer="0" * 8, serial=0, role="synchronizer", time=time, events=tuple(events))
