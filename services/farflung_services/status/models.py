"""What the commands and the admin service say about a run. A figure that is not known now is null, never an old one."""

from typing import Any, Literal

from pydantic import Field

from farflung.schema.control import AdminRecord, Checkpoint
from farflung.schema.journal import Cause
from farflung.schema.messages import Obstacle, Phase
from farflung.schema.records import Commit, Merged
from farflung.schema.settings import Settings
from farflung.schema.wire import Frozen

RunState = Literal["waiting", "running", "finished"]
LearnerState = Literal["joining", "active", "paused", "quarantined", "lost", "left", "stalled", "unknown"]
BusState = Literal["ok", "unreachable", "not given"]
AlertCode = Literal[
    "bus_unreachable",
    "bus_not_given",
    "slow_path",
    "no_synchronizer",
    "synchronizer_problem",
    "quorum_unreachable",
    "round_failing",
    "quarantined",
    "learner_lost",
    "learner_crashed",
    "always_late",
    "link_too_slow",
    "not_committing",
    "fragment_failing",
    "maintenance_problem",
    "learner_stalled",
    "learner_problem",
    "unreadable",
    "rejected",
    "guarded",
    "few_rounds",
    "work_lost",
    "same_data",
    "generated_name",
]


class Alert(Frozen):
    code: AlertCode
    critical: bool = Field(description="Whether it keeps rounds from committing.")
    message: str = Field(description="What is wrong, and what to change.")
    learners: tuple[str, ...] = Field(default=(), description="Those that have stopped, if it is about such.")


class Rejection(Frozen):
    learner: str
    reason: str


class LastRejection(Frozen):
    fragment: int
    version: int
    reason: str


class LearnerStatus(Frozen):
    """Counts run from the start of the learner's current process, and `steps` and `tokens` from its last save."""

    name: str
    state: LearnerState
    detail: str = Field("", description="Its phase while it joins or leaves, or why it is not active.")
    cause: Cause | None = Field(None, description="Why it has stopped, if it has.")
    problem: str = Field("", description="What it reports as failing, such as its uploads.")
    slow_path: str = Field("", description="Why its messages go through the bucket, if they do.")
    held: bool = Field(False, description="Paused or quarantined in the admin chain, whether or not it is live.")
    weight: float = 1.0
    region: str = ""
    host: str = Field("", description="The machine or container on which its first rank runs.")
    incarnation: int | None = Field(None, description="Rises with each restart.")
    heard_s_ago: float | None = None
    steps: int | None = None
    tokens: int = 0
    steps_per_s: float | None = None
    tokens_per_s: float | None = None
    loss: float | None = None
    share: float = Field(0.0, description="Its mean share of the merge over the recent rounds.")
    tokens_merged: int | None = None
    tokens_late: int | None = None
    tokens_overwritten: int | None = Field(None, description="Lost for any cause but lateness.")
    tokens_in_flight: int | None = Field(None, description="Neither merged nor lost so far.")
    tokens_lost: dict[str, int] = Field({}, description="By cause. With those merged and in flight, it makes all.")
    bytes_up: int | None = None
    bytes_down: int | None = None
    goodput: float | None = Field(None, description="The share of its time spent outside `run.step`.")
    longest_hold_s: float | None = None
    last_rejection: LastRejection | None = Field(None, description="Within the open and the recent rounds.")
    guarded: str = Field("", description="What the guards did to its latest merged work, if anything.")


class FragmentStatus(Frozen):
    index: int
    version: int
    hash: str
    committed_at: float
    phase: Phase | Literal["unowned", "unknown"]
    reason: str
    blocked: bool = Field(False, description="Whether it cannot commit until someone joins or an operator acts.")
    obstacle: Obstacle | None = Field(None, description="Why it is blocked.")
    synchronizer: str | None = None
    answered: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    grace_s: float | None = None
    grace_left_s: float | None = None


class SynchronizerStatus(Frozen):
    name: str
    heard_s_ago: float
    fragments: tuple[int, ...]
    problem: str
    slow_path: str = ""


class DataStatus(Frozen):
    """Of the data set that `run.loader` shares out. A stream is counted in shards."""

    length: int
    epochs: float | None = Field(description="How many the run is to train. Null if it goes on for ever.")
    epoch: float = Field(description="How many the commits hold.")
    repeats: int = Field(description="At most this many examples were trained once more than planned.")


class Status(Frozen):
    state: RunState
    reason: str
    stopping: bool = Field(description="Whether the run has ended, and its last rounds are still to come.")
    warnings: tuple[Alert, ...]
    time: float = Field(description="When this was read, in Unix seconds.")
    run: str
    store: str
    bus: BusState
    tokens: int = Field(description="Those that the commits hold, and those in flight that are expected to merge.")
    total_tokens: int | None
    budget_tokens: int = Field(description="Those that the commits hold, which alone count towards `total_tokens`.")
    progress: float | None = Field(description="The share of `total_tokens` or of the epochs that is done.")
    data: DataStatus | None = None
    useful: float | None = Field(description="Of the learners' tokens that are no longer in flight, the share merged.")
    tokens_lost: dict[str, int] = Field(description="The rest, by cause.")
    tokens_per_s: float | None
    finishes_in_s: float | None
    loss: float | None = Field(description="The mean training loss of the active learners.")
    goodput: float | None = Field(description="The share of the learners' time spent outside `run.step`.")
    overwritten: float | None = Field(description="The share of the learners' steps that adoption overwrote.")
    effective_h: float | None = Field(description="The steps that have lately passed between two versions.")
    round_s: float | None = Field(description="How long recent rounds took from the call to the close.")
    rounds: int = Field(description="Commits over all fragments.")
    last_commit_s_ago: float | None = Field(description="The age of the newest commit, by this machine's clock.")
    quorum: int
    eligible: int | None = Field(description="Live, unpaused learners whose weight is above zero.")
    settings: Settings
    checkpoints: tuple[Checkpoint, ...]
    learners: tuple[LearnerStatus, ...]
    fragments: tuple[FragmentStatus, ...]
    synchronizers: tuple[SynchronizerStatus, ...]


class Quorum(Frozen):
    """The part of the status that says whether rounds can close."""

    state: RunState
    reason: str
    warnings: tuple[Alert, ...]
    bus: BusState
    quorum: int
    eligible: int | None
    fragments: tuple[FragmentStatus, ...]
    synchronizers: tuple[SynchronizerStatus, ...]


class Contribution(Frozen):
    learner: str
    steps: int
    tokens: int
    share: float
    bytes: int
    guarded: str = Field("", description="What the guards did to it, if anything.")
    age: int = Field(0, description="The rounds that it missed before this one.")


def describe_guards(entry: Merged) -> str:
    done = []
    if entry.clip < 1:
        done.append(f"scaled down to {entry.clip:.2g} of its size")
    if entry.credited_tokens is not None:
        done.append(f"weighed as {entry.credited_tokens:,} tokens, not the {entry.tokens:,} that it claimed")
    if entry.buffers_dropped:
        done.append("merged without its buffers, which had grown far too large")
    return " and ".join(done)


class Round(Frozen):
    fragment: int
    version: int
    time: float
    hash: str
    update_bytes: int
    merged: tuple[Contribution, ...]
    rejected: tuple[Rejection, ...]
    unread: tuple[Rejection, ...] = Field((), description="Contributions that the store would not give.")
    absent: tuple[str, ...]
    late: tuple[str, ...]
    reason: str
    round_s: float
    tokens: int = Field(description="What this fragment's commits hold, up to this one.")
    rollback: str | None

    @classmethod
    def of(cls, commit: Commit) -> "Round":
        return cls(
            fragment=commit.fragment,
            version=commit.version,
            time=commit.time,
            hash=commit.hash,
            update_bytes=commit.update.size if commit.update else 0,
            merged=tuple(
                Contribution(
                    learner=m.learner,
                    steps=m.steps,
                    tokens=m.tokens,
                    share=m.share,
                    bytes=m.ref.size,
                    guarded=describe_guards(m),
                    age=m.age,
                )
                for m in commit.merged
            ),
            rejected=tuple(Rejection(learner=r.learner, reason=r.reason) for r in commit.rejected),
            unread=tuple(Rejection(learner=r.learner, reason=r.reason) for r in commit.unread),
            absent=commit.absent,
            late=commit.late,
            reason=commit.reason,
            round_s=commit.round_s,
            tokens=commit.work.tokens,
            rollback=commit.rollback,
        )


class Tick(Frozen):
    fragment: int
    version: int
    time: float
    tokens: int


class Timeline(Frozen):
    rounds: tuple[Tick, ...] = Field(description="The recent rounds, oldest first.")
    marks: dict[str, str] = Field(
        description="For each learner, a letter a round: m merged, l late, r rejected, a absent, '.' not taking part."
    )


class AuditEntry(Frozen):
    position: int
    time: float
    author: str
    action: str
    name: str
    weight: float | None
    settings: dict[str, Any]
    reason: str

    @classmethod
    def of(cls, record: AdminRecord) -> "AuditEntry":
        what = record.admin_action.model_dump(include={"action", "name", "weight", "settings", "reason"})
        return cls(position=record.control.position, time=record.time, author=record.author, **what)


class Receipt(Frozen):
    """An action is in the store by the time that this is returned."""

    message: str
    changed: bool = Field(description="False if the run was already that way.")
    position: int = Field(description="A position in the admin chain at which the action holds.")
    warnings: tuple[str, ...]
