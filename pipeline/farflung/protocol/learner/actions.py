"""What a learner's protocol asks of its threads. Each action says why."""

from collections.abc import Callable
from dataclasses import dataclass

from farflung.protocol.learner.events import Duty, Handle
from farflung.schema.data import DataPlan, LeaseTable
from farflung.schema.messages import Heartbeat
from farflung.schema.records import Commit, PayloadRef, Save
from farflung.schema.spans import Spans

# For the script's thread of every rank, in answer to its own events.


@dataclass(frozen=True)
class Capture:
    """Copy a fragment out of the model, and encode its pseudo-gradient in the background. `Encoded` follows."""

    fragment: int
    serial: int
    published: Handle
    feedback: Handle
    codec: str
    buffer: Handle
    payload: Handle
    error: Handle
    """For what quantisation misses."""
    reason: str
    final: bool = True
    """False if the payload is to be evened out, and coded anew."""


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
    prepared: bool = False
    """Whether `carry` has been done. Its result is copied in place of the published weights."""


@dataclass(frozen=True)
class ResetOptimizer:
    reason: str


@dataclass(frozen=True)
class RestoreState:
    """Take the script's `state` back to a save, or without one to how the script made it."""

    save: Save | None
    extra_state: dict[str, bytes]
    reason: str = "the run was rolled back"


@dataclass(frozen=True)
class SaveState:
    """`StateSaved` or `SaveFailed` follows."""

    serial: int
    generation: int
    steps: int
    tokens: int
    reason: str


@dataclass(frozen=True)
class SaveParts:
    """Upload the optimizer's parts from `first` on, one for each I/O rank. `PartsSaved` or `SaveFailed` follows."""

    serial: int
    first: int
    precision: str
    reason: str = "the optimizer's save goes up a few parts a step"


# For the background threads of the ranks.


@dataclass(frozen=True)
class SaveOptimizer:
    """Write the record that makes a save of these parts. `OptimizerSaved` or `SaveFailed` follows."""

    serial: int
    generation: int
    refs: tuple[PayloadRef, ...]
    reason: str = "all its parts are stored"


@dataclass(frozen=True)
class Upload:
    fragment: int
    serial: int
    base: int
    payload: Handle
    isotropic_codec: str | None = None
    """If given, the payload's matrices are first evened out, and it is coded anew with this."""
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
    into: Handle
    """For the update, or the whole version."""
    reason: str
    snapshot_of: float = 0
    """A whole version is not read from a snapshot older than both this and the newest: `SnapshotOld` follows."""


@dataclass(frozen=True)
class Apply:
    """Add an update to the published copy, in place, and check the hash."""

    fragment: int
    update: Handle
    published: Handle
    drift: tuple[Handle, ...]
    """The earlier updates since the model's version, if they are kept. Once large, they are folded into one."""
    drift_bytes: int
    reason: str = "nothing is reading the published copy"


# For the leading rank alone.


@dataclass(frozen=True)
class Draw:
    """The answer to `DrawWanted`. It has no positions if nothing is left to draw just now."""

    plan: DataPlan
    ticket: int = 0
    spans: Spans = ()
    repeats: Spans = ()
    """Positions that are not leased, and so count for nothing."""
    reason: str = "the loader wants a batch"


@dataclass(frozen=True)
class ReadLeases:
    known: LeaseTable | None
    reason: str = "the lease is running low, or may have been taken back"


@dataclass(frozen=True)
class WriteLeases:
    """The write is create-only, so it lands only on the table that it was made from."""

    table: LeaseTable
    reason: str


@dataclass(frozen=True)
class Report:
    """The answer to `HeartbeatDue`."""

    heartbeat: Heartbeat
    post: bool
    reason: str = "a heartbeat is due"


@dataclass(frozen=True)
class Poll:
    generation: int
    """If the run has been rolled back since this one, `RollbackRead` is wanted too."""
    reason: str = "the bus may have lost something"


@dataclass(frozen=True)
class Hurry:
    """Have a periodic thread take its turn now."""

    duty: Duty
    reason: str


@dataclass(frozen=True)
class Warn:
    reason: str


ModelAction = Capture | Adopt | ResetOptimizer | RestoreState | SaveState | SaveParts
RankAction = ModelAction | Prepare | Upload | Download | Apply | SaveOptimizer
Action = RankAction | Draw | ReadLeases | WriteLeases | Report | Poll | Hurry | Warn
Emit = Callable[[Action], None]
