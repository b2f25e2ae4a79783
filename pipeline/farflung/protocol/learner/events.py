"""What a learner's threads tell its protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from farflung.protocol.learner.counters import Pace
from farflung.schema.control import ControlState
from farflung.schema.data import DataProgress
from farflung.schema.messages import About, Announcement, Heartbeat
from farflung.schema.records import Commit, PayloadRef

Handle = Any
"""Tensors, bytes or a callback. The protocol never looks inside one: it keeps it, and hands it to the next job."""
Duty = Literal["upload", "download", "listen", "poll", "data", "save", "heartbeat", "tokens", "moving"]


# From the script's thread.


@dataclass(frozen=True)
class BetweenSteps:
    """The script is not using the model, so fragments may be copied out and in. Only this event leads to that."""

    steps: int
    tokens: int
    seconds_left: float
    """Until a preempted learner must be gone. Infinite before SIGTERM."""
    saving: bool = False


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
class Leave:
    timeout_s: float


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class RanksLost:
    """The leader goes on alone, without the others' shares of the published copies. No earlier job reports again."""

    buffers: Sequence[Handle]


@dataclass(frozen=True)
class Adopted:
    fragment: int


@dataclass(frozen=True)
class SaveSkipped:
    reason: str


# From the background threads.


@dataclass(frozen=True)
class Received:
    """What one wait on the bus gave, which may be nothing."""

    messages: tuple[Announcement, ...]


@dataclass(frozen=True)
class DataRead:
    data: DataProgress
    waiting: bool
    """Whether the script is in its loader, waiting for others to train the last of the data."""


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
    payload: Handle
    error: Handle
    """What quantisation missed of the pseudo-gradient."""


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
    update: Handle
    size: int
    newest: int
    """The newest version that is known to exist."""


@dataclass(frozen=True)
class Loaded:
    """The newest version, read whole."""

    commit: Commit
    values: Handle
    size: int
    passed: Commit | None
    """The version after the one that we had, if it could be read. It says what became of our contribution."""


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
    sound: bool
    """False if the copy did not come to the recorded hash, and so is spoiled."""
    drift: tuple[Handle, ...] = ()
    """`Apply.drift` with this update added."""


@dataclass(frozen=True)
class Prepared:
    fragment: int
    target: Handle


@dataclass(frozen=True)
class Saved:
    size: int


@dataclass(frozen=True)
class Failed:
    duty: Duty
    error: Exception
    retried: bool = True
    """False for a job that ended without its outcome. What it held is never released, so the learner cannot go on."""


Request = CatchUp | Join | Leave | Close
"""Each of these holds the script's thread until it has been met."""
UploadEvent = Encoded | Uploaded | UploadFailed
DownloadEvent = Fetched | Loaded | NothingNew | DownloadFailed | Applied
Event = (
    Request | UploadEvent | DownloadEvent | BetweenSteps | Prepared | PhaseBegun | Restored | Adopted | SaveSkipped
    | Received | PollDue | Polled | DataRead | Described
    | HeartbeatDue | HeartbeatSent | Saved | Failed | RanksLost
)  # fmt: skip
