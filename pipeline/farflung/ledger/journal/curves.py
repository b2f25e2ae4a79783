"""Curves as arrays, and thinning them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from farflung.schema.journal import Batch, Event, Series, Summary

Rows = NDArray[np.float64]
"""Time, tokens and value."""
Curves = dict[tuple[str, str], Rows]
"""By name and source."""

SUMMARY_POINTS = 32
SUMMARY_EVENTS = 256


def join_curves(parts: Iterable[Series]) -> Curves:
    """In the order of their times. What is not a finite number is left out."""
    pieces: dict[tuple[str, str], list[bytes]] = defaultdict(list)
    for series in parts:
        pieces[series.name, series.source].append(series.points[: len(series.points) // 24 * 24])
    curves = {}
    for key, packed in pieces.items():
        rows = np.frombuffer(b"".join(packed), "<f8").reshape(-1, 3)
        if len(rows := rows[np.isfinite(rows).all(axis=1)]):
            curves[key] = rows[rows[:, 0].argsort(kind="stable")]
    return curves


def thin(rows: Rows, most: int) -> Rows:
    """The means over equal stretches of time. A stretch without points stays a gap."""
    if len(rows) <= most:
        return rows
    starts = np.unique(rows[:, 0].searchsorted(np.linspace(rows[0, 0], rows[-1, 0], most, endpoint=False)))
    sizes = np.diff(starts, append=len(rows))
    means: Rows = np.add.reduceat(rows / np.repeat(sizes, sizes)[:, None], starts)  # dividing first cannot overflow
    return means


def as_series(curves: Mapping[tuple[str, str], Rows]) -> tuple[Series, ...]:
    return tuple(
        Series(name=name, source=source, points=rows.astype("<f8").tobytes()) for (name, source), rows in curves.items()
    )


def whole(batches: Sequence[Batch], time: float) -> Summary:
    """Some batches as one summary that leaves nothing out. It ends no sooner than `time`."""
    series, events = [one for batch in batches for one in batch.series], [e for batch in batches for e in batch.events]
    times = [time, *(event.time for event in events), *(rows[0, 0] for rows in join_curves(series).values())]
    began, ended = max(0.0, min(times)), max(time, *times, *(batch.time for batch in batches))
    return Summary.model_construct(began=began, ended=ended, series=series, events=events, all_events=len(events))


def in_order(events: Iterable[Event]) -> list[Event]:
    return sorted(events, key=lambda event: event.time)


def sum_up(parts: Sequence[Summary]) -> Summary:
    curves = join_curves(series for part in parts for series in part.series)
    return Summary(
        began=min((part.began for part in parts if part.ended), default=0.0),
        ended=min(1e10, max(part.ended for part in parts)),
        series=as_series({key: thin(rows, SUMMARY_POINTS) for key, rows in curves.items()}),
        events=tuple(in_order(event for part in parts for event in part.events)[-SUMMARY_EVENTS:]),
        all_events=sum(part.all_events for part in parts),
    )
