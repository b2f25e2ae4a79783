"""One process's part of the journal: points and events gather in memory, and go to the inbox in batches."""

import logging
import math
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from farflung.ledger.journal.curves import as_series, thin
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import AccessError, FarflungError
from farflung.schema.journal import Batch, Ending, Event, Members, Role, Scores, Traffic, batch_key
from farflung.schema.wire import pack

log = logging.getLogger(__name__)

BATCH_POINTS = 8
"""Of one curve, while the store takes the batches. While it does not, a curve keeps up to `MOST_POINTS`."""
MOST_POINTS = 512
MOST_EVENTS = 1000
SHORTEST_GAP_S, LONGEST_GAP_S = 2.0, 60.0


class JournalWriter:
    """Any thread may add to it, and that does no I/O."""

    def __init__(self, ledger: Ledger, role: Role) -> None:
        self._ledger, self._role, self._runtime = ledger, role, ledger.runtime
        self._id, self._serial = self._runtime.nonce(), 0
        self._lock, self._flushing = threading.Lock(), threading.Lock()
        self._curves: dict[tuple[str, str], list[list[float]]] = {}
        """Rows of time, tokens, value, and how many points the row is the mean of."""
        self._events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self._not_finite: set[tuple[str, str]] = set()
        self._unsent: Batch | None = None
        """Tried and failed. It may have landed all the same, so it goes again just as it is."""
        self._began_at = self._flushed_at = self._runtime.now()
        self._warned = False
        self._scores: Scores = {}
        self.members: Members | None = None
        self.endings: dict[str, Ending] = {}

    def point(self, name: str, source: str, value: float, tokens: int, time: float | None = None) -> None:
        key = (name, source)
        if not math.isfinite(value):
            if key not in self._not_finite:
                self._not_finite.add(key)
                self.event("not finite", f"{name} of {source} is {value}", tokens=tokens)
            return
        self._not_finite.discard(key)
        with self._lock:
            rows = self._curves.setdefault(key, [])
            rows.append([time or self._runtime.wall(), tokens, value, 1.0])
            if len(rows) > MOST_POINTS:
                rows[:] = thin(np.array(rows), MOST_POINTS // 2).tolist()

    def score(self, key: str, values: Mapping[str, float]) -> None:
        with self._lock:
            self._scores.setdefault(key, {}).update({name: one for name, one in values.items() if math.isfinite(one)})

    def event(
        self, kind: str, message: str, learner: str | None = None, tokens: int | None = None, **more: Any
    ) -> None:
        given: dict[str, Any] = {"time": self._runtime.wall()} | {name: value for name, value in more.items() if value}
        event = Event(kind=kind, message=message[:1000], learner=learner, tokens=tokens, **given)
        with self._lock:
            self._events.append(event)

    @property
    def due(self) -> bool:
        """A young run is written often, so that its curves soon show, and an old one seldom."""
        now = self._runtime.now()
        gap_s = SHORTEST_GAP_S if self._events else min(LONGEST_GAP_S, (now - self._began_at) / 20)
        return now - self._flushed_at >= max(SHORTEST_GAP_S, gap_s)

    def flush(self) -> None:
        """If this raises, nothing is lost."""
        with self._flushing:
            self._flushed_at, was_away = self._runtime.now(), self._unsent is not None
            if self._unsent:
                self._store(self._unsent)
            self._store(self._take(MOST_POINTS if was_away else BATCH_POINTS))

    def try_to_flush(self) -> bool:
        """The journal must never stop a run, and whatever else uses the store reports its outages."""
        try:
            self.flush()
        except FarflungError as error:
            if isinstance(error, AccessError) and not self._warned:
                self._warned = True
                log.warning("%s. The run's curves will lack this process until it may write to journal/", error)
            return False
        return True

    def _store(self, batch: Batch) -> None:
        self._unsent = batch
        self._ledger.upload(batch_key(self._ledger.manifest.run, self._id, batch.serial), pack(batch))
        self._unsent = None

    def _take(self, most: int) -> Batch:
        with self._lock:
            curves, self._curves, events = self._curves, {}, tuple(self._events)
            self._events.clear()
            scores, self._scores = self._scores, {}
        self._serial += 1
        return Batch(
            writer=self._id,
            serial=self._serial,
            role=self._role,
            time=self._runtime.wall(),
            series=as_series({key: thin(np.array(rows), most)[:, :3] for key, rows in curves.items()}),
            events=events,
            traffic=Traffic(**self._ledger.store.take_traffic()),
            members=self.members,
            endings=self.endings,
            scores=scores,
        )
