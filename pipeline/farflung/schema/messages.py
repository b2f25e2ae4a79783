"""What travels on the bus. Any message may be lost or repeated, so each states a fact and none is a command."""

import math
from typing import Annotated, Literal

from pydantic import Field

from farflung.schema.data import DataPlan
from farflung.schema.journal import Ending
from farflung.schema.records import Commit, Rejected, Tally
from farflung.schema.spans import Spans
from farflung.schema.wire import Amount, Count, Frozen, Name, Nonce, Text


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
    examples: Spans = ()
    nonce: Nonce | None = None
    """Completes the payload's key. None from a learner that knows it has no weight, and so uploads nothing."""
    hash: Text = ""
    size: Count = 0
    age: Count = 0
    """The payload was made against the version this many before `base`. No record up to `base` lists it as merged."""
    isotropic: bool = False
    """Whether its learner evens out its matrices."""


Loss = Literal["overwritten", "late", "rejected", "weightless", "rolled back"]
"""Why work did not reach the model."""


class Totals(Frozen):
    """A learner's own accounts since it started. Steps and tokens are averaged over the fragments."""

    merged_steps: Amount = 0.0
    merged_tokens: Amount = 0.0
    overwritten_steps: Amount = 0.0
    lost_tokens: dict[Loss, Amount] = {}  # noqa: RUF012
    in_flight_tokens: Amount = 0.0
    restored_tokens: Count = 0
    """Those of an earlier process, whose save this one resumed from."""
    bytes_up: Count = 0
    bytes_down: Count = 0
    bytes_saved: Count = 0
    resets: Count = 0
    elapsed_s: Amount = 0.0
    held_s: Amount = 0.0
    """Time spent inside `run.step`."""
    longest_hold_s: Amount = 0.0
    """The longest `run.step`, pauses and leaving aside."""


LearnerState = Literal["joining", "ready", "active", "paused", "draining", "leaving", "left"]
"""A draining learner has nothing left to train, unless work is lost. It has sent all its own, as a leaving one has."""


class Fault(Frozen):
    """Something that a learner has failed at, and has not succeeded at since."""

    duty: Text
    """upload, download, listen, poll, save, data, tokens or moving."""
    message: Text
    age_s: Amount = 0.0


class Standstill(Frozen):
    """A learner has trained for this long on one version of a fragment."""

    fragment: Count
    version: Count
    seconds: Amount


class About(Frozen):
    """What changes once at most in a learner's process."""

    region: Text = ""
    host: Text = ""
    generated_name: bool = False
    first_batches: Text = ""
    """A digest of what the model was given in this process's first steps."""


class Heartbeat(Frozen):
    """A learner's heartbeat. It carries every notice that is still open, so notices repeat until they commit."""

    TAG = "Heartbeat"
    learner: Name
    incarnation: Count
    serial: Count
    state: LearnerState
    phase: Text = ""
    steps: Count = 0
    tokens: Count = 0
    generation: Count = 0
    useful: Tally = Tally()
    """This process's work that has merged, or still may."""
    unmerged: Spans = ()
    """The positions that it has trained, and that still may merge."""
    unsent: bool = False
    """Whether it has work that only a further round can take."""
    flight_steps: Amount = 0.0
    """Its steps from answering a call to adopting the result, lately. 0 while it has merged in no such round."""
    step_s: Amount = 0.0
    """The larger of the next two."""
    mean_step_s: Amount = 0.0
    idle_s: Amount = 0.0
    """Since the script last called `run.step`. Time for which Farflung holds it does not count."""
    tokens_per_s: Amount = 0.0
    loss: Annotated[float, Field(allow_inf_nan=False)] | None = None
    notices: tuple[Notice, ...] = ()
    slots: tuple[Count, ...] = ()
    """In lockstep, the next interval that it will end for each fragment."""
    totals: Totals = Totals()
    faults: tuple[Fault, ...] = ()
    stuck: tuple[tuple[Count, Count], ...] = ()
    """Each fragment whose newest version it cannot read, with the version that it has."""
    snapshots_wanted: dict[Count, Count] = {}  # noqa: RUF012
    """As it joins, the fragments whose last snapshot is old, each with the version that it found."""
    standstill: Standstill | None = None
    """The longest."""
    plan: DataPlan | None = None
    repeats: Count = 0
    """Both as in the last lease table that it read, if it uses `run.loader`."""
    about: About = About()
    slow_path: Text = ""
    """Why it travels through the bucket, and not on Redis."""


class Call(Frozen):
    TAG = "Call"
    fragment: Count
    base: Count
    call: Count
    last: bool = False
    """The run has ended, and this version stands until the learners have sent their last work."""


class Abandoned(Frozen):
    """A call that ended without a commit."""

    TAG = "Abandoned"
    fragment: Count
    base: Count
    call: Count
    rejected: tuple[Rejected, ...] = ()


class Committed(Frozen):
    TAG = "Committed"
    fragment: Count
    version: Count
    record: Commit | None = None
    """A copy of the stored record, unless it is large. It saves each learner a request."""


class ActionRecorded(Frozen):
    TAG = "ActionRecorded"
    position: Count


class Seen(Frozen):
    """What a synchronizer has lately found in the store. It only tells learners when to look for themselves."""

    position: Count
    versions: tuple[tuple[Count, Count], ...]
    """Of the fragments that it owns."""
    restarted: dict[Name, Count] = {}  # noqa: RUF012
    """The incarnation of each learner of which an earlier one is still heard."""


class Forecast(Frozen):
    """What the commits will hold once the work in flight has merged. It is for schedules, and never ends a run."""

    generation: Count
    total: Tally
    included: dict[Name, tuple[Count, Tally]] = {}  # noqa: RUF012
    """The learners that it counts on, each with its incarnation and its `useful` work. They keep their leases."""
    idle: tuple[Name, ...] = ()
    """Those that are alive, and whose work cannot merge just now."""


class SynchronizerHeartbeat(Frozen):
    """A synchronizer's sign of life."""

    TAG = "SynchronizerHeartbeat"
    forecast: Forecast | None = None
    """From the owner of fragment 0."""
    stranded: tuple[Name, ...] = ()
    """Leaving learners whose work is stored, and cannot merge until more learners join."""
    seen: Seen | None = None


Announcement = Call | Abandoned | Committed | ActionRecorded | SynchronizerHeartbeat
Phase = Literal["loading", "training", "called", "grace", "merging", "ending", "finished"]
Obstacle = Literal["quorum", "nothing usable", "unreadable", "failed"]


class RoundView(Frozen):
    fragment: Count
    version: Count
    phase: Phase
    reason: str
    blocked: bool = False
    """Whether it cannot commit until someone joins or an operator acts."""
    obstacle: Obstacle | None = None
    """Why it is blocked. "failed" is the synchronizer's own loading or committing."""
    waited_s: Amount = 0.0
    """How long this version has stood while learners were there to train."""
    answered: tuple[Name, ...] = ()
    missing: tuple[Name, ...] = ()
    rejected: tuple[Rejected, ...] = ()
    unread: tuple[Rejected, ...] = ()
    grace_s: Amount | None = None
    grace_left_s: Amount | None = None


class Lease(Frozen):
    """A synchronizer's claim to a share of the fragments, with what it sees of them."""

    TAG = "Lease"
    synchronizer: Name
    capacity: Count
    reserve: Count = 0
    """Room that it offers only for fragments that nobody else can take, since it has a problem."""
    lasts_s: float = math.inf
    """The silence after which another may take over, if that is sooner than usual."""
    following: tuple[Count, ...] = ()
    """The fragments of others that it keeps a copy of."""
    rounds: tuple[RoundView, ...] = ()
    forecast: Forecast | None = None
    late: dict[Name, Count] = {}  # noqa: RUF012
    """Contributions dropped for an old base."""
    problem: str = ""
    """What keeps it from committing."""
    maintenance_problem: str = ""
    """What keeps it from writing snapshots or cleaning up."""
    slow_path: Text = ""
    """Why it lacks Redis. It then leaves the fragments to those that have it."""
    endings: dict[Name, Ending] = {}  # noqa: RUF012
    """From the journal, which outlasts the learners' last heartbeats."""


class Mailbox(Frozen):
    """One process's side of the bus in the bucket."""

    TAG = "Mailbox"
    serial: Count
    stranded: bool
    """Whether the process lacks Redis."""
    messages: tuple[tuple[Count, Text, bytes], ...]
    """Each with its number and its stream."""
    posts: tuple[tuple[Text, Text, Amount, bytes], ...]
    """Each with its board, its name and its age."""


class RedisAddress(Frozen):
    TAG = "RedisAddress"
    url: str
