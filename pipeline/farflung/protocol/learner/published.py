"""A learner's copy of one fragment's published weights, and how it is kept at the newest version."""

import math
from collections.abc import Callable

from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Apply, Download, Emit
from farflung.protocol.learner.patience import SnapshotPatience
from farflung.protocol.learner.states import CopyState, move
from farflung.schema.records import Commit

RETRY_S = 0.5
LONGEST_RETRY_S = 16.0


class PublishedCopy:
    def __init__(
        self, start: Commit, emit: Emit, new_handle: Callable[[], e.Handle], patience: SnapshotPatience | None = None
    ) -> None:
        self._emit, self._new_handle, self._patience = emit, new_handle, patience
        self.snapshot_wanted = 0
        """The version of which we have asked for a snapshot, until the copy is first loaded."""
        self.state = CopyState.ABSENT
        self.commit = start
        """The version in `values`. It never falls."""
        self.values: e.Handle = None
        """None exactly while the state is ABSENT or LOADING."""
        self.readers = 0
        """Encodings and adoptions that are using `values`. No update is applied unless this is 0."""
        self.drift: tuple[e.Handle, ...] | None = None
        """The updates that lead from the model's version to this one. None if they are unknown, or of no use."""
        self._drift_bytes = 0
        self._incoming: e.Handle = None
        """Where the present download goes."""
        self._record: Commit | None = None
        """The last that came with an announcement."""
        self._fetched: e.Fetched | None = None
        """Set exactly while the state is FETCHED or APPLYING."""
        self._wanted = 0
        """The newest version that we have been told of. A message can be wrong."""
        self._target = 0
        """What `_wanted` was when the present download began."""
        self._asked = self._asking = self._answered = 0
        """Questions to the store for the newest version: put, taken up by a download, and answered in the copy."""
        self._answer: int | None = None
        """The version that the store gave for question `_asking`, until the copy has reached it."""
        self.refusals = 0
        """Downloads in a row that the store has refused. Each may cost a snapshot, so they slow down."""
        self._retry_at = 0.0

    @property
    def readable(self) -> bool:
        return self.values is not None and self.state is not CopyState.APPLYING

    def holds(self, version: int) -> bool:
        """Whether the copy is of this version, with no newer one at hand."""
        return self.commit.version == version and self.state in (CopyState.CURRENT, CopyState.FETCHING)

    def want(self, version: int, now: float, record: Commit | None = None) -> None:
        self._wanted, self._record = max(self._wanted, version), record or self._record
        self._download(now)

    def ask_store(self, now: float) -> int:
        """Look for the newest version. Give the result to `has_answered` to learn whether the copy has got it."""
        self._asked += 1
        self._download(now)
        return self._asked

    def has_answered(self, question: int) -> bool:
        return self._answered >= question

    def release(self) -> None:
        self.readers -= 1
        self._apply()

    def take(self, event: e.DownloadEvent, now: float) -> Commit | None:
        """Returns the record that says what became of a contribution to the version that we had, if one has come."""
        verdict, newest = None, self.commit.version
        match event:
            case e.DownloadFailed(lasting=lasting):
                self.state = move(self.state, "failed")
                if self._answer is None:
                    self._asking = self._answered
                if lasting:
                    self.refusals += 1
                    self._retry_at = now + min(LONGEST_RETRY_S, RETRY_S * 2 ** min(self.refusals, 8))
                return None  # the next message or poll starts it again
            case e.SnapshotOld(_, version):
                assert self._patience is not None
                self._patience.asked(now)
                self.state, self._retry_at = move(self.state, "failed"), now + RETRY_S / 2
                self.snapshot_wanted, self._asking = self.snapshot_wanted or version, self._answered
                return None
            case e.Fetched():
                self.state, self._fetched, newest = move(self.state, "fetched"), event, event.newest
                self._apply()
            case e.Loaded(commit, _, passed):
                self.state, self.commit = move(self.state, "loaded"), commit
                self.values, self._incoming = self._incoming, None
                verdict, newest, self.drift = passed or commit, commit.version, None
                if self._patience:
                    self._patience.answered(now)
                self._patience, self.snapshot_wanted = None, 0
            case e.NothingNew():
                self.state = move(self.state, "nothing new")
                if self._wanted == self._target:
                    self._wanted = 0
            case e.Applied():
                verdict = self._applied(event)
        self.refusals, self._wanted = 0, max(self._wanted, newest)
        if self._answer is None and self._asking > self._answered:
            self._answer = newest
        if self._answer is not None and self.commit.version >= self._answer:
            self._answered, self._answer = self._asking, None
        self._download(now)
        return verdict

    def _applied(self, event: e.Applied) -> Commit:
        """Several ranks can check only the update's own hash against a record without a checksum."""
        assert self._fetched is not None
        commit, size, update = self._fetched.commit, self._fetched.size, self._incoming
        self._fetched = self._incoming = None
        sound = event.check == commit.hash or (isinstance(event.check, int) and commit.checksum in (None, event.check))
        self.state = move(self.state, "applied" if sound else "failed")
        if not sound:
            self.values = self.drift = None
            return commit
        self.commit = commit
        if self.drift is not None:
            self._drift_bytes = event.folded_bytes or size + (self._drift_bytes if self.drift else 0)
            self.drift = (update,) if event.folded_bytes else (*self.drift, update)
        return commit

    def _download(self, now: float) -> None:
        resting = (self.refusals or self.snapshot_wanted) and now < self._retry_at
        if self.state not in (CopyState.ABSENT, CopyState.CURRENT) or resting:
            return
        ask = self._answer is None and self._asked > self._answered
        if ask or self._wanted > self.commit.version:
            have = None if self.state is CopyState.ABSENT else self.commit.version
            self.state, self._target = move(self.state, "download"), max(self._wanted, self._answer or 0)
            self._asking = self._asked if ask else self._asking
            reason = "the store may hold a newer version" if ask else f"version {self._wanted} exists"
            self._incoming = into = self._new_handle()
            snapshot_of = (self.snapshot_wanted or math.inf) if self._patience and self._patience.lasts(now) else 0
            wanted = (self.commit.fragment, have, self._target, ask, self._next_record())
            self._emit(Download(*wanted, into, reason, snapshot_of))

    def _next_record(self) -> Commit | None:
        """Only one that follows from the version that we hold. Its update's hash is checked as any other's."""
        record, commit = self._record, self.commit
        follows = record and (record.run, record.fragment, record.parent) == (commit.run, commit.fragment, commit.nonce)
        return record if record and follows and record.version == commit.version + 1 else None

    def _apply(self) -> None:
        if self.state is CopyState.FETCHED and not self.readers:
            assert self._fetched is not None
            self.state = move(self.state, "apply")
            drift_bytes = self._drift_bytes + self._fetched.size if self.drift else 0
            self._emit(Apply(self.commit.fragment, self._incoming, self.values, self.drift or (), drift_bytes))
