"""A run's curves and events. Writers leave batches in an inbox, and a synchronizer binds them into pages."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from farflung.schema.wire import Count, Frozen, Name, Nonce, Text, digest

RUN, EVALUATOR = "run", "evaluator"
"""The sources of curves that are not a learner's."""
FAN_OUT = 8
"""A page of level n + 1 sums up this many of level n."""

Role = Literal["learner", "synchronizer", "evaluator"]
Time = Annotated[float, Field(ge=0, lt=1e11)]
Members = dict[Name, tuple[Count, Text]]
"""Each learner's incarnation, and whether it was last seen present, stalled, lost or left."""
Cause = Literal["finished", "preempted", "replaced", "crashed", "lost"]
"""Why a learner has stopped."""
LONGEST_DETAIL = 4000
Detail = Annotated[str, Field(max_length=LONGEST_DETAIL)]
Scores = dict[Text, dict[Text, Annotated[float, Field(allow_inf_nan=False)]]]
"""What evaluators have logged, by the `key_of` the weights, and then by name."""


def key_of(versions: Sequence[int]) -> str:
    return digest(repr(tuple(versions)).encode())[:16]


def announced_key(run: str, number: int) -> str:
    return f"journal/{run}/announced/{number:012d}"


def source_of(learner: str) -> str:
    return f"{learner} (learner)" if learner in (RUN, EVALUATOR) else learner


def inbox(run: str) -> str:
    return f"journal/{run}/inbox/"


def batch_key(run: str, writer: str, serial: int) -> str:
    return f"{inbox(run)}{writer}-{serial:012d}"


def page_key(run: str, level: int, number: int) -> str:
    """Each level's pages are numbered from 1."""
    return f"journal/{run}/{level}/{number:012d}"


class Series(Frozen):
    name: Text
    source: Text
    points: bytes
    """Rows of three little-endian float64: Unix time, the run's tokens, and the value."""


class Event(Frozen):
    time: Time
    kind: Text
    """Text, so that a later release can add to them."""
    message: Text
    learner: Name | None = None
    tokens: Count | None = None
    cause: Cause | None = None
    detail: Detail | None = None
    """The end of a traceback, or the last lines of output."""


class Ending(Frozen):
    """Of one process of a learner."""

    TAG = "Ending"
    incarnation: Count
    time: Time
    cause: Cause
    what: Text
    """It follows the learner's name in a sentence."""
    detail: Detail = ""


class Announced(Frozen):
    """The warnings of which a webhook has been told, and that have not cleared."""

    TAG = "Announced"
    nonce: Nonce
    conditions: dict[str, str]


class Traffic(Frozen):
    """Requests to the store. Lists count as writes, since they cost as much."""

    reads: Count = 0
    writes: Count = 0
    bytes_read: Count = 0
    bytes_written: Count = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic.model_construct(**{name: count + getattr(other, name) for name, count in self})


class Batch(Frozen):
    TAG = "Batch"
    writer: Nonce
    serial: Count
    """Rises with each batch of one writer, which stores them in order."""
    role: Role
    time: Time
    series: tuple[Series, ...] = ()
    events: tuple[Event, ...] = ()
    traffic: Traffic = Traffic()
    """Since the writer's last batch."""
    members: Members | None = None
    endings: dict[Name, Ending] = {}  # noqa: RUF012
    """With the members: why the last few that are absent have stopped."""
    scores: Scores = {}  # noqa: RUF012


class Page(Frozen):
    """Of level 0. Created once, with no gaps between the numbers, and never deleted."""

    TAG = "Page"
    nonce: Nonce
    time: Time
    batches: tuple[Batch, ...] = ()
    serials: dict[Nonce, Count] = {}  # noqa: RUF012
    """Each recent writer's last batch in this or any earlier page. The fields below also sum up all pages so far."""
    traffic: dict[Role, Traffic] = {}  # noqa: RUF012
    members: Members = {}  # noqa: RUF012
    endings: dict[Name, Ending] = {}  # noqa: RUF012
    scores: Scores = {}  # noqa: RUF012
    """Of the checkpoints, and of the newest versions, which may yet be pinned."""
    audited: Count = 0
    """The position up to which the admin chain's actions stand in the pages as events."""


class Summary(Frozen):
    """A page of a higher level: thinned curves, and the last events."""

    TAG = "Summary"
    began: Time
    ended: Time
    series: tuple[Series, ...] = ()
    events: tuple[Event, ...] = ()
    all_events: Count = 0
