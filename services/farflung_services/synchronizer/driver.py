"""Feeds events to the round logic, and carries out what it asks for."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Collection
from functools import partial

from farflung.core import events as e
from farflung.core.control import Change, Control
from farflung.core.coordinator import Coordinator
from farflung.core.errors import FarflungError
from farflung.core.messages import Amended, Announcement, Committed, Lease, RoundView
from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.transport.runtime import IDLE_S, Jobs
from farflung_services.synchronizer.shard import Shard

log = logging.getLogger(__name__)

STALL_S = 1.0
"""A longer gap between two decisions means that this process was frozen."""
RELOAD_S = 1.0
FETCHERS = 4


class Driver:
    """Deciding takes the lock and does no I/O. All I/O is in jobs, which report back as events."""

    def __init__(self, ledger: Ledger, channel: Channel, name: str, failed: Callable[[Exception], None]) -> None:
        self._ledger, self._channel, self._name, self._runtime = ledger, channel, name, ledger.runtime
        runtime = ledger.runtime
        self.decided_at = runtime.now()
        self._coordinator = Coordinator(ledger.control(), self.decided_at, int(runtime.token()[:12], 16))
        self._lock = threading.RLock()
        self._shards: dict[int, Shard] = {}
        self._wanted: Collection[int] = ()
        self._busy: set[int] = set()
        self._load_at: dict[int, float] = {}
        self._load_problems: dict[int, str] = {}
        self._amending: set[tuple[str, str, int]] = set()
        self._outbox: deque[Announcement] = deque(maxlen=8192)
        self._fetches = Jobs(runtime, "fetch", FETCHERS, failed)
        self._work = Jobs(runtime, "merge", min(8, max(2, os.cpu_count() or 2)), failed)
        self._snapshots = Jobs(runtime, "snapshot", 2, failed)
        self._amendments = Jobs(runtime, "amend", 1, failed)
        self._announcer = runtime.spawn("announce", self._announce)

    @property
    def control(self) -> Control:
        return self._coordinator.control

    def shards(self) -> list[Shard]:
        with self._lock:
            return list(self._shards.values())

    def lease(self, capacity: int, problem: str) -> Lease:
        with self._lock:
            loading = [
                RoundView(
                    fragment=index,
                    version=0,
                    phase="loading",
                    reason=f"fragment {index} {self._load_problems.get(index, 'is loading')}",
                    blocked=index in self._load_problems,
                )
                for index in self._wanted
                if index not in self._shards
            ]
            return Lease(
                synchronizer=self._name,
                capacity=capacity,
                rounds=(*self._coordinator.views(self._runtime.now()), *loading),
                tally=self._coordinator.tally(),
                late=self._coordinator.late(),
                problem=problem,
            )

    def own(self, fragments: Collection[int]) -> None:
        self._wanted = fragments
        self.tell()

    def drop(self, shard: Shard, below: int) -> None:
        """Someone else has committed version `below`. If that is ahead of the shard, it has to be loaded again."""
        with self._lock:
            if self._shards.get(shard.index) is shard and shard.index not in self._busy and shard.head.version < below:
                del self._shards[shard.index]
                self.tell(e.Released(shard.index))

    def tell(self, *events: e.Event) -> None:
        with self._lock:
            now = self._runtime.now()
            before: list[e.Event] = [e.Deaf()] if now - self.decided_at > STALL_S else []
            self.decided_at = now
            for action in self._coordinator.advance([*before, *events, *self._reassign(now)], now):
                self._dispatch(action)

    def _reassign(self, now: float) -> list[e.Event]:
        for index in self._wanted:
            if index not in self._shards and index not in self._busy and now >= self._load_at.get(index, now):
                self._busy.add(index)
                self._work.submit(partial(self._load, index))
        surplus = [index for index in self._shards if index not in self._wanted and index not in self._busy]
        return [e.Released(self._shards.pop(index).index) for index in surplus]

    def _dispatch(self, action: e.Action) -> None:
        match action:
            case e.Announce(message, reason):
                log.debug("fragment %d %s", message.fragment, reason)
                self._post(message)
            case e.Fetch():
                self._fetches.submit(partial(self._check, self._shards[action.fragment], action))
            case e.Merge() | e.RollBack():
                self._busy.add(action.fragment)
                self._work.submit(partial(self._commit, self._shards[action.fragment], action))
            case e.Amend(change) if (what := (change.action, change.name, change.fragment)) not in self._amending:
                self._amending.add(what)
                self._amendments.submit(partial(self._amend, change))

    def _load(self, index: int) -> None:
        try:
            self.tell(e.Controlled(self._ledger.control()))
            shard = Shard(self._ledger, index, self.control.settings)
            control = self._ledger.control()  # at least as new as the head, whose epoch it must know
        except Exception as error:
            with self._lock:
                self._load_problems[index] = f"cannot be loaded: {error}"
                self._load_at[index] = self._runtime.now() + RELOAD_S
                self._busy.discard(index)
            raise
        log.info("took over fragment %d at version %d", index, shard.head.version)
        with self._lock:
            self._shards[index] = shard
            self._load_problems.pop(index, None)
            self._busy.discard(index)
            self.tell(e.Controlled(control), e.Owned(shard.head, len(self._ledger.require_genesis().hashes)))
        self._post(Committed(fragment=index, version=shard.head.version))  # its last owner may not have lived to

    def _check(self, shard: Shard, fetch: e.Fetch) -> None:
        checked = e.Checked(fetch.fragment, fetch.stored.key)
        try:
            if fetch.base == shard.head.version:
                checked = shard.check(fetch)
        finally:
            with self._lock:
                if self._shards.get(shard.index) is shard:
                    self.tell(checked)

    def _commit(self, shard: Shard, action: e.Merge | e.RollBack) -> None:
        commit = None
        try:
            commit = shard.merge(action) if isinstance(action, e.Merge) else shard.roll_back(action)
            if commit is None:
                log.info("another synchronizer committed version %d of fragment %d", action.base + 1, shard.index)
                return
            self._post(Committed(fragment=commit.fragment, version=commit.version))
            log.debug("committed version %d of fragment %d: %s", commit.version, commit.fragment, commit.reason)
            for rejected in commit.rejected:
                log.warning("fragment %d: rejected %s as %s", commit.fragment, rejected.learner, rejected.reason)
            if spooled := shard.spool_if_due(action.control.settings):
                self._snapshots.submit(partial(shard.upload, spooled, commit))
        finally:
            with self._lock:
                self._busy.discard(shard.index)
                if commit is None:  # lost, or of unknown outcome: the state in memory is not a version's
                    del self._shards[shard.index]
                self.tell(e.Landed(commit) if commit else e.Released(shard.index))

    def _amend(self, change: Change) -> None:
        try:
            control = self._ledger.amend(change, self._name)
        finally:
            self._amending.discard((change.action, change.name, change.fragment))
        log.log(logging.DEBUG if change.routine else logging.INFO, "%s %s", change.name or "run:", change.reason)
        self._post(Amended(position=control.position))
        self.tell(e.Controlled(control))

    def _post(self, message: Announcement) -> None:
        self._outbox.append(message)
        self._announcer.wake()

    def _announce(self) -> float:
        try:
            while self._outbox:
                self._channel.announce(self._outbox.popleft())
        except FarflungError:
            self._outbox.clear()  # the lease's renewal reports the outage, and what matters is repeated
        return IDLE_S

    def stop(self, wait_s: float) -> None:
        """Let a commit that is under way finish, and announce it."""
        self._wanted = ()
        for jobs in (self._fetches, self._work, self._amendments, self._snapshots):
            jobs.stop(wait_s)
        self._announcer.stop(wait_s)
        self._announce()
