"""What the round logic is told, and what it asks for in return."""

from dataclasses import dataclass

from farflung.protocol.outer_rates import ORDINARY, Circumstances
from farflung.schema.control import AdminAction, Checkpoint, ControlState
from farflung.schema.messages import Abandoned, Call, Heartbeat
from farflung.schema.records import Commit, Merged, PayloadRef, Rejected, Work


@dataclass(frozen=True)
class HeartbeatReceived:
    heartbeat: Heartbeat
    age_s: float = 0.0


@dataclass(frozen=True)
class BusUnavailable:
    """The bus did not answer."""


@dataclass(frozen=True)
class CommitSeen:
    """Of any fragment, whoever owns it."""

    commit: Commit
    fragments: int


@dataclass(frozen=True)
class ControlStateRead:
    control: ControlState


@dataclass(frozen=True)
class FragmentAcquired:
    """The fragment's outer state is loaded at `head`, and its rounds are ours to run."""

    head: Commit
    fragments: int


@dataclass(frozen=True)
class FragmentReleased:
    fragment: int


@dataclass(frozen=True)
class ContributionChecked:
    """The outcome of a `Fetch`: a norm, a fault, why it is unreadable, or none of them if the store was away."""

    fragment: int
    key: str
    norm: float | None = None
    fault: str | None = None
    unreadable: str | None = None
    """The store answers, but will not give this object."""
    weights_norm: float = 0.0
    buffer_growth: float = 1.0


@dataclass(frozen=True)
class CommitWritten:
    commit: Commit


Event = (
    HeartbeatReceived
    | BusUnavailable
    | CommitSeen
    | ControlStateRead
    | FragmentAcquired
    | FragmentReleased
    | ContributionChecked
    | CommitWritten
)


@dataclass(frozen=True)
class Announce:
    message: Call | Abandoned
    reason: str


@dataclass(frozen=True)
class Fetch:
    fragment: int
    base: int
    learner: str
    ref: PayloadRef
    reason: str = "a notice came in"


@dataclass(frozen=True)
class Merge:
    fragment: int
    base: int
    control: ControlState
    merged: tuple[Merged, ...]
    rejected: tuple[Rejected, ...]
    unread: tuple[Rejected, ...]
    absent: tuple[str, ...]
    late: tuple[str, ...]
    sizes: tuple[tuple[float, int], ...]
    work: Work
    final: int
    slot: int
    interval_steps: float
    round_s: float
    reason: str
    circumstances: Circumstances = ORDINARY


@dataclass(frozen=True)
class RollBack:
    fragment: int
    base: int
    control: ControlState
    checkpoint: Checkpoint
    reason: str


@dataclass(frozen=True)
class Repair:
    """Store the fragment's newest version whole, so that it can be read without the objects that led to it."""

    fragment: int
    reason: str


@dataclass(frozen=True)
class Snapshot:
    """Store the fragment's newest version whole, unless that has been done."""

    fragment: int
    reason: str


@dataclass(frozen=True)
class RecordAction:
    admin_action: AdminAction

    @property
    def reason(self) -> str:
        return self.admin_action.reason


Action = Announce | Fetch | Merge | RollBack | Repair | Snapshot | RecordAction
