"""What a learner's protocol asks of its threads. Each action says why."""

from collections.abc import Callable
from dataclasses import dataclass

from farflung.protocol.learner.events import Handle
from farflung.schema.messages import Heartbeat
from farflung.schema.records import Commit

# For the script's thread, in answer to its own events.


@dataclass(frozen=True)
class Capture:
    """Copy a fragment out of the model, and encode its pseudo-gradient in the background. `Encoded` follows."""

    fragment: int
    serial: int
    published: Handle
    feedback: Handle
    codec: str
    buffer: Handle
    reason: str


@dataclass(frozen=True)
class Prepare:
    """Work out the weights that, mixed with a share `keep` of the model's own, carry its unmerged work over.

    In the background, `Prepared` follows. The work is measured from the weights that were sent, or else from the
    adopted version. That version is the published copy less the `drift`.
    """

    fragment: int
    published: Handle
    drift: tuple[Handle, ...]
    sent: tuple[Handle, Handle, Handle] | None
    """A contribution's payload, the feedback that went into it, and the error that it left."""
    keep: float
    buffer: Handle
    reason: str = "a new version has come, and the model has work that it lacks"


@dataclass(frozen=True)
class Adopt:
    """Copy weights into the model, which keeps a share `keep` of its own. `Adopted` follows."""

    fragment: int
    published: Handle
    keep: float
    reason: str
    carry: Prepare | None = None
    target: Handle = None
    """The result of `carry`, to copy in place of the published weights. Without it, `carry` is done first."""


@dataclass(frozen=True)
class ResetOptimizer:
    reason: str


@dataclass(frozen=True)
class SaveIfDue:
    reason: str = "the model is in step with the run"


@dataclass(frozen=True)
class SaveLastState:
    reason: str


@dataclass(frozen=True)
class SaveLastOptimizer:
    within_s: float
    reason: str = "the learner is leaving"


# For the background threads.


@dataclass(frozen=True)
class Upload:
    fragment: int
    serial: int
    base: int
    payload: Handle
    reason: str = "it is encoded, and its round may still be open"


@dataclass(frozen=True)
class Download:
    fragment: int
    have: int | None
    """The version in the published copy. None if there is no copy."""
    target: int
    ask_store: bool
    """Whether to look for a version beyond `target`."""
    record: Commit | None
    """Of the next version, if it came with its announcement."""
    reason: str


@dataclass(frozen=True)
class Apply:
    """Add an update to the published copy, in place, and check the hash."""

    commit: Commit
    update: Handle
    published: Handle
    drift: tuple[Handle, ...] | None
    """The updates since the model's version, if they are to be kept."""
    reason: str = "nothing is reading the published copy"


@dataclass(frozen=True)
class Report:
    """The answer to `HeartbeatDue`."""

    heartbeat: Heartbeat
    post: bool
    reason: str = "a heartbeat is due"


@dataclass(frozen=True)
class HurryHeartbeat:
    reason: str


@dataclass(frozen=True)
class Poll:
    reason: str = "the bus may have lost something"


@dataclass(frozen=True)
class HurryPoll:
    reason: str = "the control state has moved on"


@dataclass(frozen=True)
class Warn:
    reason: str


ModelAction = Capture | Adopt | ResetOptimizer | SaveIfDue | SaveLastState | SaveLastOptimizer
Action = ModelAction | Prepare | Upload | Download | Apply | Report | HurryHeartbeat | Poll | HurryPoll | Warn
Emit = Callable[[Action], None]
