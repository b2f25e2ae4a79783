"""Reading the journal's pages and inbox, and binding the one into the other."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from farflung.ledger.journal.curves import sum_up, whole
from farflung.ledger.ledger import Ledger
from farflung.protocol.chronicle import admin_event
from farflung.schema.errors import CorruptError
from farflung.schema.journal import FAN_OUT, Batch, Event, Page, Scores, Summary, Traffic, inbox, key_of, page_key
from farflung.schema.wire import pack

PAGE_BATCHES = 512
KEPT_WRITERS = 4096
CACHED_SUMMARIES = 256
RECENT_SCORES = 8

Place = tuple[int, int]
"""A level, and a page's number in it."""


def children(place: Place) -> list[Place]:
    level, number = place
    return [(level - 1, child) for child in range(FAN_OUT * (number - 1) + 1, FAN_OUT * number + 1)]


def covering(pages: int) -> list[Place]:
    """The fewest pages that sum up the first `pages` of level 0, oldest first."""
    places: list[Place] = []
    level = 0
    while pages:
        places[:0] = [(level, number) for number in range(pages - pages % FAN_OUT + 1, pages + 1)]
        level, pages = level + 1, pages // FAN_OUT
    return places


class Journal:
    """Safe to share between threads. `map_` may read side by side. A damaged object reads as an empty one."""

    def __init__(self, ledger: Ledger, map_: Callable[..., Iterator[Any]] = map) -> None:
        self._ledger, self._run, self.map = ledger, ledger.manifest.run, map_
        self._length = 0
        self.summary = functools.lru_cache(CACHED_SUMMARIES)(self._summary)
        self.page = functools.lru_cache(2)(self._page)

    def length(self) -> int:
        self._length = self._ledger.chain_end(lambda number: page_key(self._run, 0, number), self._length)
        return self._length

    def _page(self, number: int) -> Page | None:
        with suppress(CorruptError):
            return self._ledger.read(page_key(self._run, 0, number), Page)
        return None

    def last_page(self, length: int) -> Page:
        """The newest that can be read, which holds the sums of all so far."""
        pages = filter(None, map(self.page, range(length, 0, -1)))
        return next(pages, Page(nonce="0" * 8, time=0))

    def _summary(self, place: Place) -> Summary:
        """One that a synchronizer did not live to write is worked out again."""
        if place[0] == 0:
            page = self.page(place[1])
            return whole(page.batches, page.time) if page else Summary(began=0, ended=0)
        with suppress(CorruptError):
            if stored := self._ledger.read(page_key(self._run, *place), Summary):
                return stored
        return sum_up([self.summary(child) for child in children(place)])

    def inbox(self) -> dict[str, Batch | None]:
        """Read it before the pages: a batch leaves it only once a page has it."""

        def read(key: str) -> Batch | None:
            with suppress(CorruptError):
                return self._ledger.read(key, Batch)
            return None

        keys = [entry.key for entry in self._ledger.entries(inbox(self._run))][:PAGE_BATCHES]
        return dict(zip(keys, self.map(read, keys), strict=True))

    def scores(self) -> Scores:
        waiting, last = self.inbox(), self.last_page(self.length())
        return _with_scores(last.scores, unseen(waiting, last.serials))

    def admin_events(self, after: int) -> tuple[list[Event], int]:
        """Those beyond a position of the admin chain, oldest first, and the position that they reach."""
        records = list(takewhile(lambda record: record.control.position > after, self._ledger.audit()))
        return [admin_event(record) for record in reversed(records)], records[0].control.position if records else after

    def bind(self) -> None:
        """Move the inbox into the next page. Of two synchronizers that try at once, one wins, and nothing repeats."""
        ledger, length = self._ledger, self.length()
        last, waiting = self.last_page(length), self.inbox()
        batches, now = unseen(waiting, last.serials), ledger.runtime.wall()
        events, audited = self.admin_events(last.audited)
        serials, traffic, members = dict(last.serials), dict(last.traffic), last.members
        endings, scores = last.endings, _with_scores(last.scores, batches)
        for batch in batches:
            serials.pop(batch.writer, None)
            serials[batch.writer] = batch.serial
            traffic[batch.role] = traffic.get(batch.role, Traffic()) + batch.traffic
            if batch.members is not None:
                members, endings = batch.members, batch.endings
        if events:
            batches.append(Batch(writer="0" * 8, serial=audited, role="synchronizer", time=now, events=tuple(events)))
        if len(scores) > RECENT_SCORES:
            kept = {
                *(key_of(one.versions) for one in ledger.control().checkpoints.values()),
                *list(scores)[-RECENT_SCORES:],
            }
            scores = {key: values for key, values in scores.items() if key in kept}
        if batches:
            page = Page(
                nonce=ledger.runtime.nonce(),
                time=now,
                batches=tuple(batches),
                serials=dict(list(serials.items())[-KEPT_WRITERS:]),
                traffic=traffic,
                members=members,
                endings=endings,
                scores=scores,
                audited=audited,
            )
            if not ledger.write_once(page_key(self._run, 0, length + 1), page):
                return
            self._sum_up(length + 1)
        ledger.delete(list(waiting))

    def _sum_up(self, number: int) -> None:
        level = 0
        while number % FAN_OUT == 0:
            level, number = level + 1, number // FAN_OUT
            summary = sum_up([self.summary(child) for child in children((level, number))])
            self._ledger.upload(page_key(self._run, level, number), pack(summary))
        self.summary.cache_clear()


def unseen(waiting: Mapping[str, Batch | None], serials: Mapping[str, int]) -> list[Batch]:
    """Each writer's in its own order."""
    return [batch for batch in waiting.values() if batch and batch.serial > serials.get(batch.writer, 0)]


def _with_scores(earlier: Scores, batches: list[Batch]) -> Scores:
    """The last to be logged come last."""
    scores = dict(earlier)
    for batch in batches:
        for key, values in batch.scores.items():
            scores[key] = scores.pop(key, {}) | values
    return scores
