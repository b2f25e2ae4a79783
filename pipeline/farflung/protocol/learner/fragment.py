"""What a learner knows of one fragment: the version in its model, the open call, and what it has sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from farflung.protocol.learner.actions import Emit, Prepare
from farflung.protocol.learner.events import Handle
from farflung.protocol.learner.patience import SnapshotPatience
from farflung.protocol.learner.published import PublishedCopy
from farflung.protocol.learner.states import ContributionState, move
from farflung.protocol.staleness import MAX_AGE
from farflung.schema.messages import Abandoned, Call, Notice
from farflung.schema.records import Commit, PayloadRef, Rejected
from farflung.schema.spans import Spans


@dataclass(eq=False)
class Contribution:
    base: int
    serial: int
    call: int
    steps: int
    tokens: int
    examples: Spans
    last_step: int
    state: ContributionState = ContributionState.ENCODING
    error: Handle = None
    """What quantisation missed of it. It becomes the fragment's error feedback if a record lists it as merged."""
    isotropic: bool = False
    rejection: str = ""
    ref: PayloadRef | None = None
    offered_on: int = 0
    """The base in its notice. It is newer than `base` only if no record up to it can list this work."""
    payload: Handle = None
    feedback: Handle = None
    """These two and `error` give back the weights that were sent. They are dropped once the model has moved on."""
    buffer: Handle = None
    """Holds the captured fragment until it is encoded."""
    sent_at: float = 0.0
    upload_s: float = 0.0

    @property
    def in_flight(self) -> bool:
        return self.state in (ContributionState.ENCODING, ContributionState.UPLOADING)

    @property
    def may_merge(self) -> bool:
        return self.state is ContributionState.UPLOADING or (self.state is ContributionState.POSTED and bool(self.ref))

    @property
    def promising(self) -> bool:
        """Whether its work has merged, or still can."""
        return self.in_flight or self.may_merge or self.state is ContributionState.MERGED


@dataclass(eq=False)
class Carry:
    """How the model's unmerged work is to be taken over to the version in the published copy."""

    version: int
    anchor: Contribution | None
    """Work up to this contribution has merged, or still may, and so leaves the model."""
    weight: float
    """What the rest is still worth at its age."""
    action: Prepare
    prepared: bool = False


class FragmentState:
    def __init__(self, start: Commit, emit: Emit, new_handle: Callable[[], Handle], patience: SnapshotPatience) -> None:
        self.index = start.fragment
        self.published = PublishedCopy(start, emit, new_handle, patience)
        self.adopted = start
        """The version that the model last took. It is never newer than the published copy."""
        self.steps_at = self.tokens_at = 0
        """The learner's counts when it adopted that. A pseudo-gradient holds all the work since."""
        self.examples_after = 0
        """The examples of all later steps are in the model, and in no contribution that has left it."""
        self.call: Call | None = None
        """The latest call. Its base is never older than `adopted` was when it came."""
        self.abandoned: Abandoned | None = None
        self.sent: tuple[Contribution, ...] = ()
        """The last two contributions on the adopted version, since a round may close on one while the next uploads.

        Or else a single one on an older version, whose work has left the model. Nothing is sent until it is settled.
        """
        self.carry: Carry | None = None
        self.in_flight: dict[int, Contribution] = {}
        """By serial, those that a job is working on, even if an adoption has overtaken them."""
        self.notice: Notice | None = None
        """Of the newest contribution that was posted. Heartbeats repeat it until its version commits."""
        self._noticed = 0
        """That contribution's serial."""
        self._offered_after = 0
        self.feedback: Handle = None
        """The quantisation error of the last merged contribution, which goes out with the next."""
        self.retry_at: float | None = None
        """After a failed upload, nothing is sent until then."""

    @property
    def latest(self) -> Contribution | None:
        return self.sent[-1] if self.sent and self.sent[-1].state is not ContributionState.FAILED else None

    @property
    def pending(self) -> Contribution | None:
        return self.sent[0] if self.sent and self.sent[0].base < self.adopted.version else None

    @property
    def uploading(self) -> bool:
        return any(contribution.in_flight for contribution in self.sent)

    @property
    def behind(self) -> bool:
        """Whether a newer version is waiting to be adopted."""
        return self.published.commit.version > self.adopted.version

    @property
    def open_call(self) -> int:
        """The call on the adopted version, or 0."""
        return self.call.call if self.call and self.call.base == self.adopted.version else 0

    @property
    def ending(self) -> bool:
        """Whether the adopted version is known to stand until our last work has come."""
        return self.call is not None and self.call.last and self.call.base == self.adopted.version

    @property
    def abandoned_call(self) -> int:
        """The last call on the adopted version that ended without a commit, or 0."""
        return self.abandoned.call if self.abandoned and self.abandoned.base == self.adopted.version else 0

    @property
    def awaits_commit(self) -> bool:
        return self.notice is not None and self.notice.base >= self.published.commit.version

    def hear(self, message: Call | Abandoned) -> bool:
        """False for one about a version that the model has left behind."""
        if message.base < self.adopted.version:
            return False
        if isinstance(message, Call):
            self.call = message
        else:
            self._note_rejections(message.rejected)
            self.abandoned = message
            if self.call and self.call.call == message.call:
                self.call = None
        return True

    def post(self, contribution: Contribution, ref: PayloadRef | None, serial: int) -> None:
        """Without a payload, the notice only says that this learner has answered."""
        contribution.state, contribution.ref = move(contribution.state, "uploaded" if ref else "skipped"), ref
        newest = self.published.commit.version
        late = ref is not None and newest > contribution.base
        contribution.offered_on = newest if late and self._may_offer_late(contribution) else contribution.base
        if late and contribution.offered_on < newest:
            self._miss(contribution)
        if self.notice is None or self._noticed < contribution.serial:
            self._notify(contribution, contribution.call, serial)

    def offer_again(self, serial: int) -> bool:
        """Once for each call that ended without a commit. A synchronizer forgets work that it could not read."""
        if self.abandoned_call in (0, self._offered_after) or not self.notice or not self.awaits_commit:
            return False
        self._offered_after, self.notice = self.abandoned_call, self.notice.model_copy(update={"serial": serial})
        return True

    def _notify(self, contribution: Contribution, call: int, serial: int) -> None:
        ref, self._noticed = contribution.ref, contribution.serial
        self.notice = Notice(
            fragment=self.index,
            base=contribution.offered_on,
            age=contribution.offered_on - contribution.base,
            serial=serial,
            call=call,
            steps=contribution.steps,
            tokens=contribution.tokens,
            examples=contribution.examples if ref else (),
            nonce=ref.key.rpartition(".")[2] if ref else None,
            hash=ref.hash if ref else "",
            size=ref.size if ref else 0,
            isotropic=contribution.isotropic,
        )

    def _may_offer_late(self, contribution: Contribution) -> bool:
        """A notice holds for one version only, so no work can merge twice if we have seen every record up to it."""
        published = self.published
        return (
            published.drift is not None
            and contribution is self.latest
            and not any(other.state is ContributionState.MERGED for other in self.sent)
            and published.commit.version - contribution.base <= MAX_AGE
        )

    def _miss(self, contribution: Contribution) -> None:
        contribution.state = move(contribution.state, "missed")
        if not self.carry or self.carry.anchor is not contribution:
            contribution.error = contribution.payload = contribution.feedback = None

    def settle(self, commit: Commit, serial: int) -> bool:
        """Learn from a record what became of our contributions. Returns whether one is offered again."""
        self._note_rejections(commit.rejected)
        for contribution in self.sent:
            for entry in commit.merged:
                if contribution.state is not ContributionState.MERGED and entry.ref == contribution.ref:
                    contribution.state = move(contribution.state, "merged")
                    # The error of a clipped contribution is as much too large as that was.
                    self.feedback = contribution.error if entry.clip == 1 else None
        unread = {entry.key for entry in commit.unread}
        for one in self.sent:
            if one.state is ContributionState.POSTED and one.ref and one.offered_on < self.published.commit.version:
                if one.offered_on > one.base and one.ref.key not in unread and self._may_offer_late(one):
                    one.state, one.offered_on = move(one.state, "offered again"), self.published.commit.version
                    self._notify(one, 0, serial)
                    return True
                self._miss(one)
        return False

    def _note_rejections(self, rejected: Sequence[Rejected]) -> None:
        for entry in rejected:
            for contribution in self.sent:
                if contribution.ref and contribution.ref.key == entry.key:
                    contribution.state, contribution.rejection = move(contribution.state, "rejected"), entry.reason
