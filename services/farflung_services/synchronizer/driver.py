"""Feeds events to the round logic, and carries out what it asks for."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from farflung.ledger.automatic_checkpoints import AutomaticCheckpoints
from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.ledger.snapshots import Spooled
from farflung.numerics.cores import Cores
from farflung.protocol.coordinator import events as e
from farflung.protocol.coordinator.coordinator import Coordinator
from farflung.schema.control import AdminAction, ControlState
from farflung.schema.errors import AccessError, CorruptError, FarflungError, UnavailableError
from farflung.schema.messages import (
    ActionRecorded,
    Announcement,
    Committed,
    Heartbeat,
    Lease,
    RoundView,
    Seen,
    SynchronizerHeartbeat,
)
from farflung.schema.records import Commit, Rejected
from farflung.schema.wire import pack
from farflung.transport.runtime import Jobs
from farflung.transport.store.interface import connections_for
from farflung_services.synchronizer.fetching import Fetcher
from farflung_services.synchronizer.fragment import OwnedFragment, up_to_date
from farflung_services.synchronizer.health import Duty, Health
from farflung_services.synchronizer.memory import Memory
from farflung_services.synchronizer.standby import Standby

log = logging.getLogger(__name__)

STALL_S = 1.0
"""A longer gap between two decisions means that this process was frozen."""
INLINE_BYTES = 16 << 10
"""A record up to this size travels with its announcement. Redis keeps some 2,000 of those."""
RELOAD_S = 1.0
LONGEST_RELOAD_S = 16.0


@dataclass(frozen=True)
class _Setback:
    """A fragment's last failure to load or to commit."""

    reason: str
    count: int
    retry_at: float
    version: int | None
    """The version on which a commit failed. None for a load."""
    generation: int
    """A later rollback may be the remedy, so it does not wait."""


class Driver:
    """Deciding takes the lock and does no I/O. All I/O is in jobs, which report back as events."""

    def __init__(
        self,
        ledger: Ledger,
        channel: Channel,
        name: str,
        health: Health,
        failed: Callable[[Exception], None],
        cores: int = 1,
        follow: bool = False,
        memory_bytes: float | None = None,
    ) -> None:
        self._health, self._cores, self._memory = health, Cores(cores), Memory(memory_bytes)
        self._ledger, self._channel, self._name, self._runtime = ledger, channel, name, ledger.runtime
        runtime = ledger.runtime
        self.decided_at = runtime.now()
        self._coordinator = Coordinator(ledger.control(), self.decided_at, int(runtime.nonce()[:12], 16))
        self._lock = threading.RLock()
        self._owned: dict[int, OwnedFragment] = {}
        self.fragments = 0
        """How many the run has, once it has weights."""
        self._announced: dict[int, int] = {}
        self._wanted: Collection[int] = ()
        self._followed: Collection[int] = ()
        self._standby = Standby(runtime, self._up_to_date) if follow else None
        self._busy: set[int] = set()
        self._setbacks: dict[int, _Setback] = {}
        self._repairs: set[int] = set()
        self._wanted_snapshots: set[int] = set()
        self._deferred: dict[int, e.Merge | e.RollBack] = {}
        """Commits that wait for a repair to have copied the fragment's state."""
        self._recording: set[tuple[str, str, int]] = set()
        self._outbox: deque[Announcement] = deque(maxlen=8192)
        self._rejections: deque[Rejected] = deque(maxlen=1024)
        self._fetches = Fetcher(runtime, connections_for(cores), failed)
        self._work = Jobs(runtime, "merge", min(8, max(2, cores)), failed)
        self._snapshots = Jobs(runtime, "snapshot", 2, failed)
        self._recorder = Jobs(runtime, "amend", 1, failed)
        self._announcer = runtime.spawn("announce", self._announce)

    @property
    def control(self) -> ControlState:
        return self._coordinator.control

    def owned_fragments(self) -> list[OwnedFragment]:
        with self._lock:
            return list(self._owned.values())

    def heard(self) -> tuple[list[tuple[float, Heartbeat]], int]:
        """Each learner's last heartbeat with its age, and the run's tokens."""
        with self._lock:
            return self._coordinator.heard(self._runtime.now()), self._coordinator.tokens()

    def take_rejections(self) -> list[Rejected]:
        return [self._rejections.popleft() for _ in range(len(self._rejections))]

    def lease(self, capacity: int) -> Lease:
        problem = self._health.problem
        with self._lock:
            loading = [
                RoundView(fragment=index, version=0, phase="loading", reason=f"fragment {index} is loading")
                for index in self._wanted
                if index not in self._owned
            ]
            return Lease(
                synchronizer=self._name,
                capacity=0 if problem else capacity,
                reserve=capacity if problem else 0,
                rounds=tuple(map(self._with_setback, (*self._coordinator.views(self._runtime.now()), *loading))),
                following=self._standby.following() if self._standby else (),
                forecast=self._coordinator.forecast(),
                late=self._coordinator.late(),
                problem=problem,
                maintenance_problem=self._health.maintenance_problem,
            )

    def _with_setback(self, view: RoundView) -> RoundView:
        if (setback := self._setbacks.get(view.fragment)) is None:
            return view
        reason = f"fragment {view.fragment} {setback.reason}"
        return view.model_copy(update={"reason": reason, "blocked": True, "obstacle": "failed"})

    def pulse(self) -> SynchronizerHeartbeat:
        with self._lock:
            seen = Seen(
                position=self.control.position,
                versions=tuple((index, owned.head.version) for index, owned in self._owned.items()),
                restarted=self._coordinator.restarted(self._runtime.now()),
            )
            return SynchronizerHeartbeat(
                forecast=self._coordinator.forecast(),
                stranded=tuple(sorted(self._coordinator.stranded())),
                seen=None if self._health.problem else seen,
            )

    def own(self, fragments: Collection[int], followed: Collection[int] = ()) -> None:
        with self._lock:
            self._wanted, self._followed = fragments, followed
            self.tell()

    def heard_of_commit(self, fragment: int, version: int, record: Commit | None) -> None:
        self.heard_of_version(fragment, version)
        if record and record.run == self._ledger.manifest.run and self.fragments:
            self.tell(e.CommitSeen(record, self.fragments))
        if owned := self._owned.get(fragment):
            self.drop(owned, version)
        elif self._standby:
            self._standby.committed(fragment)

    def heard_of_version(self, fragment: int, version: int) -> None:
        self._announced[fragment] = version

    def read_heads(self) -> None:
        """The account needs the commits of others' fragments too. Most come with their announcements."""
        for index in range(self.fragments):
            version = self._announced.pop(index, 0)
            if index not in self._owned and self._coordinator.version(index) < version:
                with suppress(CorruptError):  # its owner reports that
                    self.tell(e.CommitSeen(self._ledger.readable_head(index, version), self.fragments))

    def drop(self, owned: OwnedFragment, below: int) -> None:
        """Someone else has committed version `below`. If that is ahead of the shard, it has to be loaded again."""
        with self._lock:
            if self._owned.get(owned.index) is owned and owned.index not in self._busy and owned.head.version < below:
                self.tell(self._release(owned.index))

    def _release(self, index: int) -> e.Event:
        owned = self._owned.pop(index)
        if self._standby:
            self._standby.keep(owned)
        return e.FragmentReleased(index)

    def tell(self, *events: e.Event) -> None:
        with self._lock:
            now = self._runtime.now()
            before: list[e.Event] = [e.BusUnavailable()] if now - self.decided_at > STALL_S else []
            self.decided_at = now
            for action in self._coordinator.advance([*before, *events, *self._reassign(now)], now):
                self._dispatch(action)

    def _reassign(self, now: float) -> list[e.Event]:
        standby = self._standby
        if standby:
            standby.follow(set(self._followed) - self._owned.keys() - self._busy, {*self._wanted, *self._followed})
        for index in self._wanted:
            setback = self._setbacks.get(index)
            due = setback is None or now >= setback.retry_at or setback.generation < self.control.generation
            if due and index not in self._owned and index not in self._busy and not (standby and standby.busy(index)):
                self._busy.add(index)
                self._work.submit(partial(self._load, index, standby.take(index) if standby else None))
        for index in sorted((self._repairs | self._wanted_snapshots) - self._busy):
            if (owned := self._owned.get(index)) and not owned.uploading:
                self._busy.add(index)
                self._work.submit(partial(self._store_whole, owned, repairing=index in self._repairs))
                self._repairs.discard(index)
                self._wanted_snapshots.discard(index)
        surplus = [index for index in self._owned if index not in self._wanted and index not in self._busy]
        return [self._release(index) for index in surplus]

    @contextmanager
    def _duty(self, duty: Duty) -> Iterator[None]:
        """Damage and mistakes are left out, since any other synchronizer would meet them too."""
        try:
            yield
        except (AccessError, UnavailableError, OSError) as error:
            self._health.failed(duty, error, self._runtime.now())
            raise
        self._health.worked(duty)

    def _set_back(self, index: int, what: str, error: Exception, version: int | None = None) -> None:
        """Each try downloads the fragment, so one that is refused is tried ever more slowly. An outage is not."""
        count = self._setbacks[index].count + 1 if index in self._setbacks else 0
        delay_s = RELOAD_S if isinstance(error, UnavailableError) else RELOAD_S * 2 ** min(count, 8)
        retry_at = self._runtime.now() + min(LONGEST_RELOAD_S, delay_s) * (version is None or count > 0)
        self._setbacks[index] = _Setback(
            f"cannot be {what}: {error}", count, retry_at, version, self.control.generation
        )

    def _dispatch(self, action: e.Action) -> None:
        match action:
            case e.Announce(message, reason):
                log.debug("fragment %d %s", message.fragment, reason)
                self._post(message)
            case e.Fetch():
                self._fetches.submit(action, partial(self._check, self._owned[action.fragment], action))
            case e.Repair(fragment, reason):
                log.warning("fragment %d: %s, so it is stored again", fragment, reason)
                self._repairs.add(fragment)
            case e.Snapshot(fragment, reason):
                log.debug("fragment %d gets a snapshot, since %s", fragment, reason)
                self._wanted_snapshots.add(fragment)
            case e.Merge() | e.RollBack() if action.fragment in self._busy:
                self._deferred[action.fragment] = action
            case e.Merge() | e.RollBack():
                self._busy.add(action.fragment)
                self._work.submit(partial(self._commit, self._owned[action.fragment], action))
            case e.RecordAction(admin_action) if (
                what := (admin_action.action, admin_action.name, admin_action.fragment)
            ) not in self._recording:
                self._recording.add(what)
                self._recorder.submit(partial(self._record_action, admin_action))

    def _up_to_date(self, index: int, copy: OwnedFragment | None) -> OwnedFragment:
        return up_to_date(copy, self._ledger, index, self.control, self._cores, self._memory)

    def _load(self, index: int, copy: OwnedFragment | None) -> None:
        try:
            self.tell(e.ControlStateRead(self._ledger.control()))
            with self._duty("read"):
                owned = self._up_to_date(index, copy)
                owned.take_over(self.control.settings)
            control = self._ledger.control()  # at least as new as the head, whose generation it must know
        except Exception as error:
            with self._lock:
                self._set_back(index, "loaded", error)
                self._busy.discard(index)
            raise
        log.info("took over fragment %d at version %d", index, owned.head.version)
        with self._lock:
            self._owned[index] = owned
            if index in self._setbacks and self._setbacks[index].version != owned.head.version:
                del self._setbacks[index]
            self._busy.discard(index)
            self.tell(e.ControlStateRead(control), e.FragmentAcquired(owned.head, self.fragments))
        self._post(Committed(fragment=index, version=owned.head.version))  # its last owner may not have lived to

    def _check(self, owned: OwnedFragment, fetch: e.Fetch) -> e.ContributionChecked:
        checked = e.ContributionChecked(fetch.fragment, fetch.ref.key)
        try:
            if fetch.base == owned.head.version:
                checked = owned.check(fetch)
        finally:
            with self._lock:
                if self._owned.get(owned.index) is owned:
                    self.tell(checked)
        return checked

    def _store_whole(self, owned: OwnedFragment, repairing: bool) -> None:
        try:
            if not (owned.loaded and owned.head.version):  # version 0 lies where only learners may write
                return
            if repairing:
                self._snapshots.submit(partial(self._upload, owned, owned.spool(), owned.head, repairing=True))
            else:
                owned.want_snapshot()
                self._snapshot_if_due(owned, self.control)
        finally:
            with self._lock:
                self._busy.discard(owned.index)
                if action := self._deferred.pop(owned.index, None):
                    self._dispatch(action)

    def _upload(self, owned: OwnedFragment, spooled: Spooled, commit: Commit, repairing: bool = False) -> None:
        try:
            with self._duty("snapshot"):
                owned.upload(spooled, commit)
                if repairing:
                    self._ledger.mend(commit)
        except UnavailableError:
            if repairing:
                self._repairs.add(owned.index)
            raise

    def _commit(self, owned: OwnedFragment, action: e.Merge | e.RollBack) -> None:
        commit = None
        try:
            with self._duty("write"):
                commit = owned.merge(action) if isinstance(action, e.Merge) else owned.roll_back(action)
            self._setbacks.pop(owned.index, None)
            if commit is None:
                log.info("another synchronizer committed version %d of fragment %d", action.base + 1, owned.index)
                return
            small = len(pack(commit)) <= INLINE_BYTES
            self._post(Committed(fragment=commit.fragment, version=commit.version, record=commit if small else None))
            log.debug("committed version %d of fragment %d: %s", commit.version, commit.fragment, commit.reason)
            self._rejections += commit.rejected
            for rejected in commit.rejected:
                log.warning("fragment %d: rejected %s as %s", commit.fragment, rejected.learner, rejected.reason)
            self._snapshot_if_due(owned, action.control)
        except Exception as error:
            if commit is None:
                self._set_back(owned.index, "committed", error, action.base)
            raise
        finally:
            with self._lock:
                self._busy.discard(owned.index)
                if commit is None:  # lost, or of unknown outcome: the state in memory is not a version's
                    del self._owned[owned.index]
                self.tell(e.CommitWritten(commit) if commit else e.FragmentReleased(owned.index))

    def _snapshot_if_due(self, owned: OwnedFragment, control: ControlState) -> None:
        try:
            if spooled := owned.spool_if_due(control.settings):
                self._snapshots.submit(partial(self._upload, owned, spooled, owned.head))
        except OSError as error:
            cause = f"cannot write a snapshot's temporary file ({error.strerror}); make room in TMPDIR"
            self._health.failed("snapshot", cause, self._runtime.now())

    def _record_action(self, admin_action: AdminAction) -> None:
        try:
            with self._duty("record"):
                if admin_action.action == "seal" and admin_action.fragment == 0:
                    self._pin_the_end()
                control = self._ledger.record_action(admin_action, self._name)
        finally:
            self._recording.discard((admin_action.action, admin_action.name, admin_action.fragment))
        log.log(
            logging.DEBUG if admin_action.routine else logging.INFO,
            "%s %s",
            admin_action.name or "run:",
            admin_action.reason,
        )
        self._post(ActionRecorded(position=control.position))
        self.tell(e.ControlStateRead(control))

    def _pin_the_end(self) -> None:
        try:
            AutomaticCheckpoints(self._ledger, self._name).at_the_end()
        except CorruptError as error:
            log.warning("the end has no checkpoint: %s", error)

    def _post(self, message: Announcement) -> None:
        self._outbox.append(message)
        self._announcer.wake()

    def _announce(self) -> float:
        try:
            while self._outbox:
                self._channel.announce(self._outbox.popleft())
        except FarflungError:
            self._outbox.clear()  # the lease's renewal reports the outage, and what matters is repeated
        return self._runtime.timing.idle_s

    def stop(self, wait_s: float) -> None:
        """Let a commit that is under way finish, and announce it."""
        self._wanted = self._followed = ()
        if self._standby:
            self._standby.stop()
        for jobs in (self._fetches, self._work, self._recorder, self._snapshots):
            jobs.stop(wait_s)
        self._announcer.stop(wait_s)
        self._announce()
