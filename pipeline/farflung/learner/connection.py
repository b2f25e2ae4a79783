"""The leading rank's periodic threads: they listen to the bus, send heartbeats, poll the store and keep the lease."""

import logging
from collections.abc import Callable

from farflung.ledger.channel import Channel
from farflung.ledger.endings import record_ending
from farflung.ledger.leases import newest_leases
from farflung.ledger.ledger import Ledger
from farflung.ledger.saves import read_extra_state, save_of
from farflung.protocol.learner import actions as a
from farflung.protocol.learner import events as e
from farflung.protocol.learner.counters import Counters
from farflung.schema import keys
from farflung.schema.control import Checkpoint
from farflung.schema.data import LeaseRecord
from farflung.schema.errors import FarflungError, ReplacedError
from farflung.schema.messages import Heartbeat
from farflung.schema.settings import Settings
from farflung.transport.bus.interface import Cursors
from farflung.transport.runtime import Worker, stop_all

log = logging.getLogger(__name__)

RETRY_S = 0.3
SHORTEST_BEAT_S = 0.02


class Connection:
    """Each thread's turn returns the seconds until its next. `tell` returns the actions that are the caller's own."""

    def __init__(
        self,
        ledger: Ledger,
        channel: Channel,
        cursors: Cursors,
        name: str,
        incarnation: int,
        counters: Counters,
        settings: Callable[[], Settings],
        tell: Callable[[e.Event], list[a.Action]],
    ) -> None:
        self._ledger, self._channel, self._cursors, self._timing = ledger, channel, cursors, ledger.runtime.timing
        self._name, self._incarnation = name, incarnation
        self._counters, self._settings, self._tell = counters, settings, tell
        self._workers: dict[e.Duty, Worker] = {}

    def start(self) -> None:
        self._spawn("poll", self._poll, self._timing.poll_s)
        self._spawn("heartbeat", self._beat, RETRY_S)
        self._spawn("listen", self._listen, RETRY_S)
        self._spawn("data", self._lease, self._timing.poll_s)

    def _spawn(self, duty: e.Duty, turn: Callable[[], float], retry_s: float) -> None:
        def reporting() -> float:
            try:
                return turn()
            except Exception as error:
                if not isinstance(error, FarflungError):
                    log.error("unexpected error in the background exchange", exc_info=error)
                self._tell(e.Failed(duty, error))
                return retry_s

        self._workers[duty] = self._ledger.runtime.spawn(duty, reporting)

    def hurry(self, duty: e.Duty) -> None:
        if duty in self._workers:  # one that is not there yet is about to take its first turn
            self._workers[duty].wake()

    def _listen(self) -> float:
        messages = self._channel.listen(self._cursors, self._timing.listen_s)
        self._tell(e.Received(tuple(message for message in messages if not isinstance(message, Heartbeat))))
        return 0.0

    def _beat(self) -> float:
        settings, pace = self._settings(), self._counters.pace()
        delay_s = min(self._timing.longest_beat_s, settings.learner_timeout_s / 4)
        for report in self._tell(e.HeartbeatDue(pace)):
            assert isinstance(report, a.Report)
            self._channel.report(report.heartbeat, report.post)
            self._tell(e.HeartbeatSent(report.heartbeat, report.post))
            if report.heartbeat.state in ("ready", "active"):  # its steps are the synchronizer's clock
                interval_s = settings.sync_every * pace.step_s
                delay_s = min(delay_s, max(SHORTEST_BEAT_S, interval_s / self._timing.beats_per_interval))
        return delay_s

    def _poll(self) -> float:
        ledger = self._ledger
        for poll in self._tell(e.PollDue()):
            assert isinstance(poll, a.Poll)
            ledger.fence.check()
            control = ledger.control()
            if ledger.store.exists(keys.claim(self._name, self._incarnation + 1)):
                record_ending(ledger, self._name, self._incarnation, "replaced", "was replaced by a newer process")
                raise ReplacedError(
                    f"a newer process has joined as {self._name!r}; give each learner its own FARFLUNG_LEARNER"
                )
            if control.rollback and control.generation > poll.generation:
                self._read_rollback(control.generation, control.rollback)
            self._tell(e.Polled(control))
        return self._timing.poll_s

    def _read_rollback(self, generation: int, checkpoint: Checkpoint) -> None:
        ledger, extra_state = self._ledger, {}
        if ledger.require_genesis().extra_state:
            commits = [ledger.require_commit(*place) for place in enumerate(checkpoint.versions)]
            extra_state = read_extra_state(ledger, commits, checkpoint)
        save = save_of(ledger, self._name, checkpoint)
        self._tell(e.RollbackRead(generation, save, extra_state | (save.extra_state if save else {})))

    def _lease(self) -> float:
        ledger, nonce = self._ledger, self._ledger.runtime.nonce
        actions = self._tell(e.LeasesDue())
        while actions:
            action = actions.pop()
            if isinstance(action, a.ReadLeases):
                actions = self._tell(e.LeasesRead(*newest_leases(ledger, action.known)))
                continue
            assert isinstance(action, a.WriteLeases)
            table = action.table
            record = LeaseRecord(
                run=ledger.manifest.run, nonce=nonce(), learner=self._name, reason=action.reason, table=table
            )
            if not ledger.write_once(keys.lease_record(table.number), record):
                return int(nonce()[:2], 16) / 25_000  # so that the learners which collided do not do so again
            actions = self._tell(e.LeasesRead(table.number, table))
        return self._timing.poll_s

    def stop(self, wait_s: float) -> None:
        stop_all(self._workers.values(), self._ledger.runtime, 0.0)
        self._channel.bus.close()
        stop_all(self._workers.values(), self._ledger.runtime, wait_s)
