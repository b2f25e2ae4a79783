"""What travels on the bus. Any message may be lost or repeated, so each states a fact and none is a command."""

from typing import Annotated, Literal

from pydantic import Field

from farflung.core.records import Rejected, Tally
from farflung.core.wire import Amount, Count, Frozen, Name, Text, Token


class Notice(Frozen):
    """Points at a contribution."""

    fragment: Count
    base: Count
    serial: Count
    """Rises with each contribution of one process."""
    call: Count
    """The call that it answers; in lockstep, the interval that it ends; 0 when sent unasked."""
    steps: Annotated[int, Field(ge=1, lt=1 << 62)]
    tokens: Count
    token: Token | None = None
    """Completes the payload's key. None from a learner that knows it has no weight, and so uploads nothing."""
    hash: Text = ""
    size: Count = 0


class Totals(Frozen):
    """A learner's own accounts since it started. Steps and tokens are averaged over the fragments."""

    merged_steps: Amount = 0.0
    merged_tokens: Amount = 0.0
    late_tokens: Amount = 0.0
    overwritten_steps: Amount = 0.0
    overwritten_tokens: Amount = 0.0
    bytes_up: Count = 0
    bytes_down: Count = 0
    bytes_saved: Count = 0
    resets: Count = 0
    elapsed_s: Amount = 0.0
    held_s: Amount = 0.0
    """Time spent inside `run.step`."""
    longest_hold_s: Amount = 0.0
    """The longest `run.step`, pauses and leaving aside."""


LearnerState = Literal["joining", "ready", "active", "paused", "leaving", "left"]


class Progress(Frozen):
    """A learner's heartbeat. It carries every notice that is still open, so notices repeat until they commit."""

    learner: Name
    incarnation: Count
    serial: Count
    state: LearnerState
    phase: Text = ""
    region: Text = ""
    steps: Count = 0
    tokens: Count = 0
    tokens_recorded: Count = 0
    """How many of `tokens` the run is known to have counted."""
    step_s: Amount = 0.0
    tokens_per_s: Amount = 0.0
    loss: Annotated[float, Field(allow_inf_nan=False)] | None = None
    notices: tuple[Notice, ...] = ()
    slots: tuple[Count, ...] = ()
    """In lockstep, the next interval that it will end for each fragment."""
    totals: Totals = Totals()


class Call(Frozen):
    fragment: Count
    base: Count
    call: Count


class Abandoned(Frozen):
    """A call that ended without a commit."""

    fragment: Count
    base: Count
    call: Count
    rejected: tuple[Rejected, ...] = ()


class Committed(Frozen):
    fragment: Count
    version: Count


class Amended(Frozen):
    position: Count


class Pulse(Frozen):
    """A synchronizer's sign of life."""

    tally: Tally


Announcement = Call | Abandoned | Committed | Amended | Pulse
Phase = Literal["loading", "training", "called", "grace", "merging", "ending", "finished"]


class RoundView(Frozen):
    fragment: Count
    version: Count
    phase: Phase
    reason: str
    blocked: bool = False
    """Whether it cannot commit until someone joins or an operator acts."""
    answered: tuple[Name, ...] = ()
    missing: tuple[Name, ...] = ()
    rejected: tuple[Rejected, ...] = ()
    grace_s: Amount | None = None
    grace_left_s: Amount | None = None


class Lease(Frozen):
    """A synchronizer's claim to a share of the fragments, with what it sees of them."""

    synchronizer: Name
    capacity: Count
    rounds: tuple[RoundView, ...] = ()
    tally: Tally = Tally()
    late: dict[Name, Count] = {}  # noqa: RUF012
    """Contributions dropped for an old base."""
    problem: str = ""
