"""What a learner's threads tell its protocol."""

from dataclasses import dataclass
from typing import Any, Literal

from farflung.protocol.learner.counters import Pace
from farflung.schema.control import ControlState
from farflung.schema.data import DataPlan, LeaseTable
from farflung.schema.messages import About, Announcement, Heartbeat
from farflung.schema.records import Commit, PayloadRef, Save

Handle = Any
"""Names tensors or bytes, of which each rank holds its share for as long as the protocol keeps the handle."""
Duty = Literal["upload", "download", "listen", "poll", "data", "save", "heartbeat", "tokens", "moving"]


# From the script's thread.


@dataclass(frozen=True)
class BetweenSteps:
    """The script is not using the model, so fragments may be copied out and in. Only this event leads to that."""

    steps: int
    tokens: int
    seconds_left: float
    """Until a preempted learner must be gone. Infinite before SIGTERM."""


@dataclass(frozen=True)
class CatchUp:
    """Put the newest published weights in the model."""


@dataclass(frozen=True)
class PhaseBegun:
    """What a joining learner is doing, for the status."""

    phase: str


@dataclass(frozen=True)
class Restored:
    """The learner goes on from the counts in its save."""

    steps: int
    tokens: int


@dataclass(frozen=True)
class Join:
    """The learner is set up, and waits only for the run to start."""


@dataclass(frozen=True)
class AwaitData:
    """The loader has run dry. It waits until there is more to draw, or the run is over."""

    steps: int


@dataclass(frozen=True)
class Leave:
    timeout_s: float


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class RanksLost:
    """The leader goes on alone, without the others' shares of the published copies. No earlier job reports again."""


@dataclass(frozen=True)
class Adopted:
    fragment: int


@dataclass(frozen=True)
class LoaderOpened:
    plan: DataPlan
    draw_size: int
    """The positions in one batch for all ranks, or 1 for a shard."""


@dataclass(frozen=True)
class DrawWanted:
    """The protocol answers with `Draw`, or with nothing while a lease is on its way."""

    multiple: int = 1
    """The last of the data is filled up with repeats, to a multiple of this."""
    repeats: bool = False
    """Whether any examples will do, for a rank that must keep up with the others."""


@dataclass(frozen=True)
class Delivered:
    """The script has been given a batch of a draw, to train in this step."""

    ticket: int
    step: int
    last: bool = True
    """A shard gives many."""


@dataclass(frozen=True)
class IteratorDropped:
    """With it goes all that had been read ahead."""


# From the background threads.


@dataclass(frozen=True)
class Received:
    """What one wait on the bus gave, which may be nothing."""

    messages: tuple[Announcement, ...]


@dataclass(frozen=True)
class LeasesDue:
    """The protocol answers with `ReadLeases`, or with nothing."""


@dataclass(frozen=True)
class LeasesRead:
    """The protocol answers with `WriteLeases`, or with nothing."""

    length: int
    table: LeaseTable | None


@dataclass(frozen=True)
class Described:
    """What the learner has found out about itself, for its heartbeats."""

    about: About


@dataclass(frozen=True)
class PollDue:
    """The protocol answers with `Poll`, or with nothing."""


@dataclass(frozen=True)
class Polled:
    control: ControlState


@dataclass(frozen=True)
class RollbackRead:
    """What this learner had beside the weights, at the checkpoint that the run has gone back to."""

    generation: int
    save: Save | None
    extra_state: dict[str, bytes]


@dataclass(frozen=True)
class HeartbeatDue:
    pace: Pace


@dataclass(frozen=True)
class HeartbeatSent:
    heartbeat: Heartbeat
    posted: bool


@dataclass(frozen=True)
class Encoded:
    fragment: int
    serial: int


@dataclass(frozen=True)
class Uploaded:
    fragment: int
    serial: int
    ref: PayloadRef


@dataclass(frozen=True)
class UploadFailed:
    fragment: int
    serial: int
    error: Exception


@dataclass(frozen=True)
class Fetched:
    """The update that leads to the next version."""

    commit: Commit
    size: int
    newest: int
    """The newest version that is known to exist."""


@dataclass(frozen=True)
class Loaded:
    """The newest version, read whole."""

    commit: Commit
    size: int
    passed: Commit | None
    """The version after the one that we had, if it could be read. It says what became of our contribution."""


@dataclass(frozen=True)
class SnapshotOld:
    """Nothing was downloaded, since a new snapshot would spare many updates."""

    fragment: int
    newest: int


@dataclass(frozen=True)
class NothingNew:
    fragment: int


@dataclass(frozen=True)
class DownloadFailed:
    fragment: int
    error: Exception
    lasting: bool
    """Whether the store answered, and would most likely answer the same again."""


@dataclass(frozen=True)
class Applied:
    fragment: int
    check: str | int | None
    """The copy's hash, or with several ranks its checksum. None if the update was malformed."""
    folded_bytes: int = 0
    """If not 0, the update's handle now holds the whole drift, in this size."""


@dataclass(frozen=True)
class Prepared:
    fragment: int


@dataclass(frozen=True)
class StateSaved:
    size: int


@dataclass(frozen=True)
class PartsSaved:
    """Some more of the optimizer's state, which has so many parts and bytes in all."""

    refs: tuple[PayloadRef, ...]
    all_parts: int
    all_bytes: int


@dataclass(frozen=True)
class OptimizerSaved:
    size: int


@dataclass(frozen=True)
class SaveFailed:
    of_optimizer: bool
    error: Exception | None
    """None for state that is not finite, which must not replace a sound save."""
    stored: bool = True
    """Whether it was the store that failed, and not the script's objects."""


@dataclass(frozen=True)
class Failed:
    duty: Duty
    error: Exception
    retried: bool = True
    """False for a job that ended without its outcome. What it held is never released, so the learner cannot go on."""


Request = CatchUp | Join | AwaitData | Leave | Close
"""Each of these holds the script's thread until it has been met."""

UploadEvent = Encoded | Uploaded | UploadFailed
DownloadEvent = Fetched | Loaded | SnapshotOld | NothingNew | DownloadFailed | Applied
SaveEvent = StateSaved | PartsSaved | OptimizerSaved | SaveFailed
DataEvent = LoaderOpened | DrawWanted | Delivered | IteratorDropped | LeasesDue | LeasesRead
Event = (
    Request | UploadEvent | DownloadEvent | SaveEvent | DataEvent
    | BetweenSteps | Prepared | PhaseBegun | Restored | Adopted
    | Received | PollDue | Polled | RollbackRead | Described
    | HeartbeatDue | HeartbeatSent | Failed | RanksLost
)  # fmt: skip
