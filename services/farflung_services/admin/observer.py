"""One look at a run's store and bus, at a cost that does not grow with its history."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from farflung.core.control import Control
from farflung.core.errors import FarflungError
from farflung.core.messages import Lease, Progress
from farflung.core.records import Commit, Manifest
from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.transport.store import QUICK
from farflung.transport.urls import redis_url
from farflung_services.admin.history import RECENT_ROUNDS, Entry, Recent
from farflung_services.admin.models import BusState

BUS_TIMEOUT_S = 1.5
_FRESH_LEASE_S = 1.0


@dataclass(frozen=True)
class Heard:
    """What the bus holds, each with its age in seconds."""

    state: BusState
    problem: str = ""
    learners: list[tuple[float, Progress]] = field(default_factory=list)
    leases: list[tuple[float, Lease]] = field(default_factory=list)


@dataclass(frozen=True)
class Observation:
    time: float
    store: str
    manifest: Manifest
    control: Control
    heads: list[Commit]
    recent: Recent
    heard: Heard

    @property
    def finished(self) -> bool:
        return self.control.finished(len(self.heads))


class Observer:
    """Safe to share between threads. It keeps only commit records, which never change, and a bounded number."""

    def __init__(self, ledger: Ledger, channel: Channel | None) -> None:
        self.ledger, self.channel = ledger, channel
        self._pool = ThreadPoolExecutor(16, thread_name_prefix="farflung-status")
        self._kept: tuple[dict[tuple[int, int], Entry], Recent] = ({}, Recent([]))
        self._heads: list[Commit] = []

    @classmethod
    def open(cls, store: str | None, redis: str | None) -> "Observer":
        ledger, url = Ledger.open(store, QUICK), redis_url(redis)
        return cls(ledger, Channel.open(url, ledger.manifest.run, BUS_TIMEOUT_S) if url else None)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self.channel:
            self.channel.bus.close()

    def listen(self) -> Heard:
        if self.channel is None:
            return Heard("not given")
        try:
            # A synchronizer's farewell is a lease with room for nothing.
            leases = [(age_s, lease) for age_s, lease in self.channel.leases() if lease.capacity or lease.problem]
            return Heard("ok", learners=self.channel.learners(), leases=leases)
        except FarflungError as error:
            return Heard("unreachable", str(error))

    def observe(self, heard: Heard | None = None) -> Observation:
        """Raises if the store does not answer. A bus that does not is part of the result."""
        ledger, heard = self.ledger, heard or self.listen()
        control = ledger.control()  # before the heads, so that a finished run shows its last versions
        heads = self._read_heads(heard, control)
        recent = self._read_recent(heads)
        return Observation(ledger.runtime.wall(), ledger.store.url, ledger.manifest, control, heads, recent, heard)

    def _read_heads(self, heard: Heard, control: Control) -> list[Commit]:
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
        found = self._pool.map(lambda index: self.ledger.head(index, owned.get(index, 0)), unsure)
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

        def read(place: tuple[int, int]) -> Entry:
            head = heads[place[0]]
            return Entry(head if head.version == place[1] else self.ledger.require_commit(*place))

        unread = [place for place in wanted if place not in kept]
        entries = {place: kept[place] for place in wanted if place in kept}
        entries |= dict(zip(unread, self._pool.map(read, unread), strict=True))
        recent = Recent([[entries[place] for place in chain] for chain in chains])
        self._kept = (entries, recent)
        return recent
