"""The routes that read a run's journal: its curves and events."""

from collections import defaultdict
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from farflung.ledger.journal.curves import Curves
from farflung.schema.journal import EVALUATOR, RUN, Event, source_of
from farflung_services.status.past import NEVER, POINTS, Past

VIEW_EVENTS = 1000

Since = Annotated[float, Query(ge=0, le=NEVER, description="The start of the span, in Unix seconds.")]
Until = Annotated[float, Query(ge=0, le=NEVER, description="Its end.")]
Learner = Annotated[str | None, Query(description="Only what concerns this learner.")]


class Curve(BaseModel):
    name: str
    source: str = Field(description="`run`, `evaluator` or a learner.")
    time: list[float] = Field(description="Each point's, in Unix seconds and in rising order.")
    tokens: list[int] = Field(description="The run's count at each point. With `undone`, it falls at a rollback.")
    value: list[float]


class Span(BaseModel):
    curves: list[Curve]
    events: list[Event] = Field(description="Oldest first, and thinned if there are very many.")
    more_events: bool = Field(description="Whether `/v1/events` may have more for this span.")
    more_learners: bool = Field(description="Whether `learners` left some curves out.")


def journal_routes(past: Past) -> APIRouter:
    router = APIRouter()

    @router.get("/curves")
    def curves(
        since: Since = 0,
        until: Until = NEVER,
        points: Annotated[int, Query(ge=2, le=10 * POINTS, description="The most for one curve.")] = POINTS,
        learner: Learner = None,
        learners: Annotated[int, Query(ge=0, description="The most learners' curves of one name.")] = 8,
        undone: Annotated[bool, Query(description="Also the points that rollbacks have undone.")] = False,
    ) -> Span:
        """The curves and events of any span of the run. The narrower the span, the finer the curves."""
        view = past.view(since, until, points, undone)
        wanted = {key: rows for key, rows in view.curves.items() if learner is None or key[1] == source_of(learner)}
        shown, events = _few_learners(wanted, learners), _about(learner, view.events)
        return Span(
            curves=[
                Curve(
                    name=name,
                    source=source,
                    time=rows[:, 0].round(3).tolist(),
                    tokens=list(map(round, rows[:, 1].tolist())),
                    value=rows[:, 2].tolist(),
                )
                for (name, source), rows in shown.items()
            ],
            events=events[-VIEW_EVENTS:],
            more_events=view.all_events > len(view.events) or len(events) > VIEW_EVENTS,
            more_learners=len(shown) < len(wanted),
        )

    @router.get("/events")
    def events(
        since: Since = 0,
        until: Until = NEVER,
        learner: Learner = None,
        limit: Annotated[int, Query(ge=1, le=100_000, description="The newest are kept.")] = 1000,
    ) -> list[Event]:
        """What has happened, in words, oldest first. Page back with `until`."""
        return [event for event in _about(learner, past.events()) if since <= event.time <= until][-limit:]

    return router


def _about(learner: str | None, events: list[Event]) -> list[Event]:
    return [event for event in events if learner in (None, event.learner)]


def _few_learners(curves: Curves, most: int) -> Curves:
    """Those still there near the span's end come first, in name order, so that the choice holds from call to call."""
    if not curves:
        return {}
    began, ended = min(rows[0, 0] for rows in curves.values()), max(rows[-1, 0] for rows in curves.values())
    lately = ended - (ended - began) / 10
    sources: dict[str, list[str]] = defaultdict(list)
    for name, source in sorted(curves, key=lambda key: (curves[key][-1, 0] < lately, key)):
        if source not in (RUN, EVALUATOR):
            sources[name].append(source)
    left_out = {(name, source) for name, ranked in sources.items() for source in ranked[most:]}
    return {key: rows for key, rows in curves.items() if key not in left_out}
