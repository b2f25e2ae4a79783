"""The curves and events that commit records alone can give, for a run that kept no journal."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from farflung.ledger.journal.curves import as_series
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import CorruptError
from farflung.schema.journal import RUN, Batch, Event, source_of
from farflung.schema.records import Commit

SAMPLED = 128
"""Of the first fragment's versions."""


def recorded_past(ledger: Ledger, until: float, map_: Callable[..., Iterator[Any]]) -> Batch:
    def read(version: int) -> Commit | None:
        with suppress(CorruptError):
            return ledger.commit(0, version)
        return None

    genesis = ledger.genesis() if until else None
    newest = ledger.newest_version(0) if genesis else -1
    versions = sorted({newest * step // SAMPLED for step in range(SAMPLED + 1)}) if genesis else []
    commits = [commit for commit in map_(read, versions) if commit and commit.time < until]
    points: dict[tuple[str, str], list[tuple[float, int, float]]] = defaultdict(list)
    events: list[Event] = []
    for before, commit in pairwise(commits):
        for source, name, value in _figures(before, commit, len(genesis.hashes) if genesis else 0):
            points[name, source].append((commit.time, commit.token_count.total, value))
        events += _events(before, commit)
    series = as_series({key: np.array(rows) for key, rows in points.items()})
    return Batch(writer="0" * 8, serial=0, role="synchronizer", time=0, series=series, events=tuple(events))


def _figures(before: Commit, commit: Commit, fragments: int) -> Iterator[tuple[str, str, float]]:
    """Bytes are those of this round, as if every fragment's since the last sample had been the same."""
    if (seconds := commit.time - before.time) <= 0 or commit.generation != before.generation or not commit.update:
        return
    rounds_per_s = fragments * (commit.version - before.version) / seconds
    yield RUN, "tokens_per_s", max(0, commit.token_count.total - before.token_count.total) / seconds
    yield RUN, "learners", len(commit.merged)
    yield RUN, "bytes_up_per_s", rounds_per_s * sum(entry.ref.size for entry in commit.merged)
    yield RUN, "bytes_down_per_s", rounds_per_s * commit.update.size * len(commit.learners)
    for name, (incarnation, tokens) in commit.token_count.counted.items():
        earlier = before.token_count.counted.get(name)
        if earlier and earlier[0] == incarnation and name in commit.learners:
            yield source_of(name), "tokens_per_s", max(0, tokens - earlier[1]) / seconds


def _events(before: Commit, commit: Commit) -> Iterator[Event]:
    def event(kind: str, learner: str, message: str) -> Event:
        return Event(
            time=commit.time, kind=kind, message=message[:1000], learner=learner, tokens=commit.token_count.total
        )

    for name, (incarnation, _) in commit.token_count.counted.items():
        if incarnation > before.token_count.counted.get(name, (0, 0))[0]:
            yield event("joined", name, f"{name} had joined" + " again" * (incarnation > 1))
    for rejected in commit.rejected:
        yield event("rejected", rejected.learner, f"{rejected.learner} was rejected as {rejected.reason}")
