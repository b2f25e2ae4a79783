"""Sets of positions, kept as runs so that their size does not grow with the data set's."""

from collections.abc import Iterable, Iterator

from farflung.schema.data import Span

Spans = tuple[Span, ...]


def union(*sets: Iterable[Span]) -> Spans:
    """In order, with neighbours joined."""
    joined: list[Span] = []
    for start, stop in sorted(span for spans in sets for span in spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        elif start < stop:
            joined.append((start, stop))
    return tuple(joined)


def split(spans: Spans, count: int) -> tuple[Spans, Spans]:
    """The first `count` positions, and the rest."""
    for index, (start, stop) in enumerate(spans):
        if count < stop - start:
            return union(spans[:index], [(start, start + count)]), ((start + count, stop), *spans[index + 1 :])
        count -= stop - start
    return spans, ()


def positions(spans: Iterable[Span]) -> Iterator[int]:
    for start, stop in spans:
        yield from range(start, stop)
