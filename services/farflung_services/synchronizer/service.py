"""A synchronizer: it listens, keeps its lease, polls the store, and leaves the rounds to its driver."""

import logging
import re
import socket
from contextlib import suppress

import torch

from farflung.core import events as e
from farflung.core import keys
from farflung.core.control import Control
from farflung.core.errors import ConflictError, FarflungError, NewerFormatError, UsageError
from farflung.core.messages import Amended, Committed, Progress, Pulse
from farflung.core.records import Genesis
from farflung.core.sharing import UNLIMITED
from farflung.core.wire import check_name
from farflung.ledger.channel import ANNOUNCEMENTS, PROGRESS, Channel
from farflung.ledger.ledger import Ledger, require_create_only
from farflung.transport.runtime import Outage, Worker
from farflung_services.synchronizer.driver import Driver
from farflung_services.synchronizer.housekeeping import Housekeeping
from farflung_services.synchronizer.peers import Peers

log = logging.getLogger(__name__)

TICK_S = 0.025
RENEW_S = 0.3
POLL_S = 1.0
LISTEN_S = 0.5
HUNG_S = 30.0
STOP_S = 2.0


class Synchronizer:
    def __init__(
        self, ledger: Ledger, channel: Channel, *, name: str | None = None, max_fragments: int | None = None
    ) -> None:
        if max_fragments is not None and max_fragments < 1:
            raise UsageError(f"a synchronizer cannot hold at most {max_fragments} fragments; give 1 or more")
        host = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname()).strip("-")[:40] or "sync"
        self.name = check_name(name or f"{host}-{ledger.runtime.token()[:6]}", "synchronizer name")
        self._ledger, self._channel, self._capacity = ledger, channel, max_fragments or UNLIMITED
        self._peers = Peers(channel, ledger.runtime)
        self._store = Outage(log, "the store", "Nothing commits until that is mended")
        self._bus = Outage(log, "Redis", "No round is called until it is back")
        self._fault = ""
        self._fragments = 0
        self._driver: Driver | None = None
        self._workers: list[Worker] = []
        self._stopped = False
        self._fatal: FarflungError | None = None
        self.housekeeping = Housekeeping(ledger, channel, self.name, self._owned)

    def run(self, linger: bool = False) -> None:
        """Work until stopped or, unless `linger`, until the run is finished."""
        torch.set_num_threads(1)  # fragments merge side by side, each in chunks too small to share out
        self.start()
        try:
            self.housekeeping.start()
            while not self._stopped and (linger or not self.finished()):
                self._ledger.runtime.sleep(2 * TICK_S)
            self.housekeeping.stop()
            if self.finished():
                log.info("the run is finished")
                with suppress(FarflungError):
                    self.housekeeping.payloads()
        finally:
            self.close()
        if self._fatal:
            raise self._fatal

    def start(self) -> None:
        ledger, settings = self._ledger, self._ledger.manifest.settings
        self._cursors = self._channel.bus.tail(PROGRESS, ANNOUNCEMENTS)
        require_create_only(ledger.store, settings, ledger.runtime)
        if settings.single_synchronizer:
            self._peers.require_alone()
        known: list[e.Event] = [e.Counted(lease.tally) for _, lease in self._channel.leases()]
        heads = ledger.heads()
        known += [e.Counted(head.tally) for head in heads]
        known += [e.Heard(progress, age_s) for age_s, progress in self._channel.learners()]
        self._fragments = len(heads)
        self._driver = Driver(ledger, self._channel, self.name, self._failed)
        self._driver.tell(*known)
        self._poller = ledger.runtime.spawn("poll", self._poll)
        turns = {"listen": self._listen, "lease": self._renew, "tick": self._tick}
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
            self._channel.renew(self.driver.lease(0, "").model_copy(update={"rounds": ()}))

    @property
    def driver(self) -> Driver:
        assert self._driver is not None, "start comes first"
        return self._driver

    def finished(self) -> bool:
        return self.driver.control.finished(self._fragments)

    def alive(self) -> bool:
        return self._driver is None or self._ledger.runtime.now() - self._driver.decided_at < HUNG_S

    def problem(self) -> str:
        return "starting" if self._driver is None else self._store.problem or self._bus.problem

    def _owned(self) -> tuple[Control, dict[int, int]]:
        return self.driver.control, {shard.index: shard.head.version for shard in self.driver.shards()}

    def _failed(self, error: Exception) -> None:
        if isinstance(error, ConflictError | NewerFormatError):
            self._fatal, self._stopped = error, True
        elif not isinstance(error, FarflungError):
            log.error("unexpected error", exc_info=error)
        elif str(error) != self._fault and not self._store.problem:
            self._fault = str(error)
            log.warning("%s. Trying again", error)

    def _tick(self) -> float:
        self.driver.tell()
        return TICK_S

    def _listen(self) -> float:
        try:
            messages = self._channel.listen(self._cursors, LISTEN_S)
        except FarflungError:
            self.driver.tell(e.Deaf())
            return RENEW_S
        events: list[e.Event] = []
        for message in messages:
            match message:
                case Progress():
                    events.append(e.Heard(message))
                case Pulse(tally=tally):
                    events.append(e.Counted(tally))
                case Amended(position=position) if position > self.driver.control.position:
                    self._poller.wake()
                case Committed(fragment=fragment, version=version):
                    for shard in self.driver.shards():
                        if shard.index == fragment:
                            self.driver.drop(shard, version)
        self.driver.tell(*events)
        return 0.0

    def _renew(self) -> float:
        driver = self.driver
        lease = driver.lease(0 if self._store.problem else self._capacity, self._store.problem)
        try:
            self._peers.renew(lease)
            self._channel.announce(Pulse(tally=lease.tally))
        except FarflungError as error:
            self._bus.failed(error)
            return RENEW_S
        self._bus.worked()
        driver.own(self._peers.share(self.name, self._fragments, [shard.index for shard in driver.shards()]))
        return RENEW_S

    def _poll(self) -> float:
        try:
            genesis = self._ledger.genesis() or self._accept_proposal()
            self._fragments = len(genesis.hashes) if genesis else 0
            self.driver.tell(e.Controlled(self._ledger.control()))
            for shard in self.driver.shards():
                version = shard.head.version
                if shard.overtaken():
                    self.driver.drop(shard, version + 1)
        except (ConflictError, NewerFormatError) as error:
            self._failed(error)
        except FarflungError as error:
            self._store.failed(error)
        else:
            self._store.worked()
        return POLL_S if self._fragments else RENEW_S

    def _accept_proposal(self) -> Genesis | None:
        """A learner that may not write commits leaves the record of its initial weights for us to commit."""
        for entry in self._ledger.store.entries(keys.INITIAL):
            if entry.key.endswith("/proposal") and (proposal := self._ledger.read(entry.key, Genesis)):
                self._ledger.write_once(keys.GENESIS, proposal)
                break
        return self._ledger.genesis()
