"""What the round logic is told, and what it asks for in return."""

from dataclasses import dataclass

from farflung.core.control import Change, Checkpoint, Control
from farflung.core.messages import Abandoned, Call, Progress
from farflung.core.records import Commit, Merged, Rejected, Stored, Tally


@dataclass(frozen=True)
class Heard:
    progress: Progress
    age_s: float = 0.0


@dataclass(frozen=True)
class Deaf:
    """The bus did not answer."""


@dataclass(frozen=True)
class Counted:
    tally: Tally


@dataclass(frozen=True)
class Controlled:
    control: Control


@dataclass(frozen=True)
class Owned:
    """The fragment's outer state is loaded at `head`, and its rounds are ours to run."""

    head: Commit
    fragments: int


@dataclass(frozen=True)
class Released:
    fragment: int


@dataclass(frozen=True)
class Checked:
    """The outcome of a `Fetch`: a norm, a fault, or neither when the store did not answer."""

    fragment: int
    key: str
    norm: float | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Landed:
    commit: Commit


Event = Heard | Deaf | Counted | Controlled | Owned | Released | Checked | Landed


@dataclass(frozen=True)
class Announce:
    message: Call | Abandoned
    reason: str


@dataclass(frozen=True)
class Fetch:
    fragment: int
    base: int
    learner: str
    stored: Stored
    reason: str = "a notice came in"


@dataclass(frozen=True)
class Merge:
    fragment: int
    base: int
    control: Control
    merged: tuple[Merged, ...]
    rejected: tuple[Rejected, ...]
    absent: tuple[str, ...]
    late: tuple[str, ...]
    sizes: tuple[tuple[float, int], ...]
    tally: Tally
    final: int
    slot: int
    interval_steps: float
    round_s: float
    reason: str


@dataclass(frozen=True)
class RollBack:
    fragment: int
    base: int
    control: Control
    checkpoint: Checkpoint
    tally: Tally
    reason: str


@dataclass(frozen=True)
class Amend:
    change: Change

    @property
    def reason(self) -> str:
        return self.change.reason


Action = Announce | Fetch | Merge | RollBack | Amend
