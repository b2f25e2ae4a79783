"""One look at a run's store and bus, at a cost that does not grow with its history."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from farflung.ledger.channel import Channel
from farflung.ledger.leases import newest_leases
from farflung.ledger.ledger import FENCE_S, Ledger
from farflung.protocol.liveness import is_live
from farflung.schema.control import ControlState
from farflung.schema.data import DataPlan, LeaseTable
from farflung.schema.errors import CorruptError, FarflungError, NotFoundError
from farflung.schema.messages import Heartbeat, Lease, RoundView
from farflung.schema.records import Commit, Manifest
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import redis_url
from farflung_services.status.history import RECENT_ROUNDS, Entry, Recent
from farflung_services.status.models import BusState

BUS_TIMEOUT_S = 1.5
_FRESH_LEASE_S = 1.0


@dataclass(frozen=True)
class BusView:
    """What the bus holds, each with its age in seconds."""

    state: BusState
    problem: str = ""
    learners: list[tuple[float, Heartbeat]] = field(default_factory=list)
    leases: list[tuple[float, Lease]] = field(default_factory=list)

    @property
    def audible(self) -> bool:
        """Whether it shows the run's processes. They may be heard in the bucket where Redis is away."""
        return self.state == "ok" or bool(self.learners or self.leases)

    def owners(self) -> dict[int, tuple[float, Lease, RoundView]]:
        """During a handover two leases name a fragment. The sound synchronizer's counts, and then the newer."""
        ranked = sorted(self.leases, key=lambda post: (not post[1].problem, not post[1].slow_path, -post[0]))
        return {view.fragment: (age_s, lease, view) for age_s, lease in ranked for view in lease.rounds}


@dataclass(frozen=True)
class Observation:
    time: float
    store: str
    manifest: Manifest
    control: ControlState
    heads: list[Commit]
    recent: Recent
    heard: BusView
    plan: DataPlan | None = None
    repeats: int = 0

    @property
    def finished(self) -> bool:
        return self.control.finished(len(self.heads))


class Observer:
    """Safe to share between threads. It keeps only commit records, which never change, and a bounded number."""

    def __init__(self, ledger: Ledger, channel: Channel | None, parallel: bool = True, given: bool = True) -> None:
        """Without `parallel`, records are read one by one in the calling thread, as a simulation needs.

        `given` says whether a person has named the Redis.
        """
        self.ledger, self.channel, self._given = ledger, channel, given
        self._pool = ThreadPoolExecutor(16, thread_name_prefix="farflung-status")
        self._map: Callable[..., Iterator[Any]] = self._pool.map if parallel else map
        self._kept: tuple[dict[tuple[int, int], Entry | None], Recent] = ({}, Recent([]))
        self._heads: list[Commit] = []
        self._leases: LeaseTable | None = None

    @classmethod
    def open(cls, store: str | None, redis: str | None) -> "Observer":
        ledger, url = Ledger.open(store, QUICK), redis_url(redis)
        return cls(ledger, Channel.open(url, ledger, BUS_TIMEOUT_S), given=bool(url))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self.channel:
            self.channel.bus.close()

    def listen(self) -> BusView:
        if self.channel is None:
            return BusView("not given")
        try:
            # A synchronizer's farewell is a lease with room for nothing.
            leases = [(age_s, lease) for age_s, lease in self.channel.leases() if lease.capacity or lease.problem]
            learners, failure = self.channel.learners(), self.channel.bus.error
        except FarflungError as error:
            leases, learners, failure = [], [], self.channel.bus.error or error
        if failure is None:
            return BusView("ok", learners=learners, leases=leases)
        # While the synchronizers have Redis, the bucket shows only the few learners that do not.
        if not (any(lease.slow_path for _, lease in leases) if leases else any(not age_s for age_s, _ in learners)):
            leases, learners = [], []
        is_missed = self._given or (bool(leases or learners) and not isinstance(failure, NotFoundError))
        return BusView("unreachable" if is_missed else "not given", str(failure), learners, leases)

    def observe(self, heard: BusView | None = None) -> Observation:
        """Raises if the store does not answer. A bus that does not is part of the result."""
        ledger = self.ledger
        ledger.fence.check(FENCE_S)  # before listening, since it also says where on the bus the run is
        heard = heard or self.listen()
        control = ledger.control()  # before the heads, so that a finished run shows its last versions
        heads = self._read_heads(heard, control)
        recent = self._read_recent(heads)
        data = self._read_plan(heard, control) if heads else (None, 0)
        now = ledger.runtime.wall()
        return Observation(now, ledger.store.url, ledger.manifest, control, heads, recent, heard, *data)

    def _read_plan(self, heard: BusView, control: ControlState) -> tuple[DataPlan | None, int]:
        """With the repeats. Live learners tell of both, which spares a request."""
        live = [beat for age_s, beat in heard.learners if is_live(beat, age_s, control.settings)]
        newest = max((beat for beat in live if beat.plan), key=lambda beat: beat.repeats, default=None)
        if live and not control.end and (newest or self._leases is None):
            return (newest.plan, newest.repeats) if newest else (None, 0)
        _, self._leases = newest_leases(self.ledger, self._leases)
        return (self._leases.plan, self._leases.repeats) if self._leases else (None, 0)

    def _read_heads(self, heard: BusView, control: ControlState) -> list[Commit]:
        genesis = self.ledger.genesis()
        if genesis is None:
            return []
        owned = {
            view.fragment: view.version
            for age_s, lease in heard.leases
            for view in lease.rounds
            if age_s < _FRESH_LEASE_S and view.phase not in ("loading", "merging")
        }
        # A fragment whose owner has just named the version that we hold needs no request.
        heads = {h.fragment: h for h in self._heads if control.end is None and owned.get(h.fragment) == h.version}
        unsure = [index for index in range(len(genesis.hashes)) if index not in heads]
        found = self._map(lambda index: self.ledger.readable_head(index, owned.get(index, 0)), unsure)
        heads |= dict(zip(unsure, found, strict=True))
        self._heads = ordered = [heads[index] for index in sorted(heads)]
        return ordered

    def _read_recent(self, heads: list[Commit]) -> Recent:
        kept, recent = self._kept
        depth = -(-RECENT_ROUNDS // (len(heads) or 1))
        chains = [[(h.fragment, version) for version in range(1, h.version + 1)[-depth:]] for h in heads]
        wanted = [place for chain in chains for place in chain]
        if kept.keys() == set(wanted):
            return recent

        def read(place: tuple[int, int]) -> Entry | None:
            head = heads[place[0]]
            try:
                return Entry(head if head.version == place[1] else self.ledger.require_commit(*place))
            except CorruptError:
                return None  # `verify` reports it, and so does whoever it holds up

        unread = [place for place in wanted if place not in kept]
        entries = {place: kept[place] for place in wanted if place in kept}
        entries |= dict(zip(unread, self._map(read, unread), strict=True))
        recent = Recent([[entry for place in chain if (entry := entries[place])] for chain in chains])
        self._kept = (entries, recent)
        return recent
