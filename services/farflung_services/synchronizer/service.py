"""A synchronizer: it listens, keeps its lease, polls the store, and leaves the rounds to its driver."""

import logging
import re
import socket
from contextlib import suppress

import torch

from farflung.ledger.channel import ANNOUNCEMENTS, PROGRESS, Channel
from farflung.ledger.connecting import ABSENCE_S, ride_out
from farflung.ledger.ledger import Ledger, require_create_only
from farflung.protocol.coordinator import events as e
from farflung.protocol.coordinator.sharing import UNLIMITED
from farflung.schema import keys
from farflung.schema.control import ControlState
from farflung.schema.errors import (
    AccessError,
    ConflictError,
    CorruptError,
    FarflungError,
    NewerFormatError,
    UnavailableError,
    UsageError,
)
from farflung.schema.messages import ActionRecorded, Committed, Heartbeat, Lease, Seen, SynchronizerHeartbeat
from farflung.schema.records import Genesis
from farflung.schema.wire import check_name
from farflung.transport.runtime import Worker
from farflung.transport.store.interface import connections_for
from farflung_services.synchronizer.driver import Driver
from farflung_services.synchronizer.health import Duty, Health
from farflung_services.synchronizer.housekeeping import Housekeeping
from farflung_services.synchronizer.peers import Peers
from farflung_services.synchronizer.recording import Recorder
from farflung_services.synchronizer.scheduling import Scheduler, WallClockScheduler

log = logging.getLogger(__name__)

HUNG_S = 30.0
STOP_S = 2.0
_PROBES: dict[Duty, tuple[str, ...]] = {
    "write": ("updates/probe", "commits/probe"),
    "record": ("admin/probe",),
    "read": (),
    "fetch": (),
}
"""The duties that only an owner of fragments does, with keys that no reader looks for."""


class Synchronizer:
    def __init__(
        self,
        ledger: Ledger,
        channel: Channel,
        *,
        name: str | None = None,
        max_fragments: int | None = None,
        cores: int | None = None,
        follow: bool = False,
        memory_bytes: float | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        if max_fragments is not None and max_fragments < 1:
            raise UsageError(f"a synchronizer cannot hold at most {max_fragments} fragments; give 1 or more")
        host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname()).strip("-")[:40] or "sync"
        self.name = check_name(name or f"{host}-{ledger.runtime.nonce()[:6]}", "synchronizer name")
        self._ledger, self._channel, self._capacity = ledger, channel, max_fragments or UNLIMITED
        self._timing = ledger.runtime.timing
        self._cores, self._follow, self._memory_bytes = cores or ledger.runtime.cores, follow, memory_bytes
        ledger.store.connections = connections_for(self._cores)
        self._peers = Peers(channel, ledger.runtime, follow)
        self._health = Health()
        self._unreadable: set[tuple[int, str]] = set()
        self._fault = ""
        self._driver: Driver | None = None
        self._workers: list[Worker] = []
        self._stopped = False
        self.fatal: FarflungError | None = None
        self.housekeeping = Housekeeping(
            ledger, channel, self.name, self._health, self._owned, scheduler or WallClockScheduler()
        )

    def run(self, linger: bool = False) -> None:
        """Work until stopped or, unless `linger`, until the run is finished."""
        torch.set_num_threads(1)  # we share the chunks out ourselves, and one is too small to share
        runtime = self._ledger.runtime
        ride_out(self.start, runtime, runtime.now() + ABSENCE_S)
        try:
            self.housekeeping.start()
            while not self._stopped and (linger or not self.finished()):
                self._ledger.runtime.sleep(2 * self._timing.tick_s)
            self.housekeeping.stop()
            if self.finished():
                log.info("the run is finished")
                self.housekeeping.attempt(self.housekeeping.payloads)
        finally:
            self.close()
        if self.fatal:
            raise self.fatal

    def start(self) -> None:
        ledger, settings = self._ledger, self._ledger.manifest.settings
        self._cursors = self._channel.bus.tail(PROGRESS, ANNOUNCEMENTS)
        require_create_only(ledger.store, settings, ledger.runtime)
        if settings.single_synchronizer:
            self._peers.require_alone()
        heads = ledger.heads(readable=True)
        known: list[e.Event] = [e.CommitSeen(head, len(heads)) for head in heads]
        known += [e.HeartbeatReceived(heartbeat, age_s) for age_s, heartbeat in self._channel.learners()]
        driver = Driver(
            ledger, self._channel, self.name, self._health, self._failed, self._cores, self._follow, self._memory_bytes
        )
        driver.fragments = len(heads)
        driver.tell(*known)
        self._driver = driver
        self._recorder = Recorder(ledger, self.name, self._driver, self._health)
        self._channel.bus.serve()
        self._poller = ledger.runtime.spawn("poll", self._poll)
        turns = {"listen": self._listen, "lease": self._renew, "tick": self._tick, "record": self._recorder.turn}
        self._workers = [self._poller, *(ledger.runtime.spawn(name, turn) for name, turn in turns.items())]
        log.info("synchronizer %s serves %s", self.name, ledger.store.url)

    def stop(self) -> None:
        self._stopped = True

    def close(self) -> None:
        """Hand our fragments over at once, by a last lease with room for none."""
        self.housekeeping.stop()
        for worker in self._workers:
            worker.stop(STOP_S)
        self.driver.stop(STOP_S)
        with suppress(FarflungError):
            self._channel.renew(
                self.driver.lease(0).model_copy(update={"rounds": (), "following": (), "problem": "", "forecast": None})
            )
        if not self.fatal and not self._health.problem:
            self._recorder.finish()
        self._channel.bus.close()

    @property
    def driver(self) -> Driver:
        assert self._driver is not None, "start comes first"
        return self._driver

    def finished(self) -> bool:
        return self.driver.control.finished(self.driver.fragments)

    def alive(self) -> bool:
        return self._driver is None or self._ledger.runtime.now() - self._driver.decided_at < HUNG_S

    def problem(self) -> str:
        return "starting" if self._driver is None else self._health.problem

    def _owned(self) -> tuple[ControlState, dict[int, int]]:
        return self.driver.control, {owned.index: owned.head.version for owned in self.driver.owned_fragments()}

    def _failed(self, error: Exception) -> None:
        if isinstance(error, ConflictError | NewerFormatError):
            self.fatal, self._stopped = error, True
        elif not isinstance(error, FarflungError | OSError):
            log.error("unexpected error", exc_info=error)
        elif str(error) != self._fault and not self._health.problem:
            self._fault = str(error)
            log.warning("%s. Trying again", error)

    def _tick(self) -> float:
        self.driver.tell()
        return self._timing.tick_s

    def _listen(self) -> float:
        try:
            messages = self._channel.listen(self._cursors, self._timing.listen_s)
        except FarflungError as error:
            self._health.failed("listen", error, self._ledger.runtime.now())
            self.driver.tell(e.BusUnavailable())
            return self._timing.renew_s
        self._health.worked("listen")
        events: list[e.Event] = []
        for message in messages:
            match message:
                case Heartbeat():
                    events.append(e.HeartbeatReceived(message))
                case SynchronizerHeartbeat(seen=Seen(versions=versions)):
                    for fragment, version in versions:
                        self.driver.heard_of_version(fragment, version)
                case ActionRecorded(position=position) if position > self.driver.control.position:
                    self._poller.wake()
                case Committed(fragment=fragment, version=version, record=record):
                    self.driver.heard_of_commit(fragment, version, record)
        self.driver.tell(*events)
        return 0.0

    def _renew(self) -> float:
        driver = self.driver
        try:
            # First, so that the lease does not tell of an outage that is over.
            self._channel.announce(driver.pulse())
        except FarflungError as error:
            self._health.failed("lease", error, self._ledger.runtime.now())
        else:
            self._health.worked("lease")
        lease = driver.lease(self._capacity).model_copy(update={"endings": self._recorder.endings})
        try:
            self._peers.renew(lease)
        except FarflungError as error:
            self._health.failed("lease", error, self._ledger.runtime.now())
            self._health.forget("listen")  # Redis is away for everyone, so that is no reason to hand over
            return self._timing.renew_s
        self._note_unreadable(lease)
        share = self._peers.share(self.name, self.driver.fragments, [owned.index for owned in driver.owned_fragments()])
        driver.own(share, set(self._peers.to_follow(self.name, self.driver.fragments)) - share)
        return self._peers.next_renewal_s()

    def _note_unreadable(self, lease: Lease) -> None:
        """A round that failed for contributions that we cannot read may succeed in another synchronizer."""
        blocked = {(view.fragment, view.unread[0].key): view for view in lease.rounds if view.obstacle == "unreadable"}
        if fresh := blocked.keys() - self._unreadable:
            self._health.failed("fetch", blocked[min(fresh)].unread[0].reason, self._ledger.runtime.now())
        elif lease.rounds and not any(view.unread or view.phase == "loading" for view in lease.rounds):
            self._health.put_on_probation("fetch")
        self._unreadable = set(blocked)

    def _try_again(self) -> None:
        """After a rest, ask for fragments again. Writing can be tried first, which spares a useless takeover."""
        for duty, written in _PROBES.items():
            if self._health.rested(duty, self._ledger.runtime.now()):
                try:
                    for key in written:
                        self._ledger.probe(key)
                except (AccessError, UnavailableError):
                    continue
                self._health.put_on_probation(duty)

    def _poll(self) -> float:
        try:
            self._ledger.fence.check(1.5 * self._timing.poll_s)
            genesis = self._ledger.genesis() or self._accept_proposal()
            self.driver.fragments = len(genesis.hashes) if genesis else 0
            self.driver.tell(e.ControlStateRead(self._ledger.control()))
            for owned in self.driver.owned_fragments():
                version = owned.head.version
                if owned.overtaken():
                    self.driver.drop(owned, version + 1)
            self.driver.read_heads()
            self._try_again()
        except (ConflictError, NewerFormatError) as error:
            self._failed(error)
        except FarflungError as error:
            self._health.failed("poll", error, self._ledger.runtime.now())
        else:
            self._health.worked("poll")
        return self._timing.poll_s if self.driver.fragments else self._timing.renew_s

    def _accept_proposal(self) -> Genesis | None:
        """A learner that may not write commits leaves the record of its initial weights for us to commit."""
        for entry in self._ledger.entries(keys.INITIAL):
            with suppress(CorruptError):  # damaged, or a deleted run's
                if entry.key.endswith("/proposal") and (proposal := self._ledger.read(entry.key, Genesis)):
                    self._ledger.write_once(keys.GENESIS, proposal)
                    break
        return self._ledger.genesis()
