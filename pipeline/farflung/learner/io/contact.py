"""A learner's three periodic threads: one listens to the bus, one sends heartbeats, and one polls the store."""

from collections.abc import Callable

from farflung.learner.io.reporting import Tell, report_failures
from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Report
from farflung.protocol.learner.counters import Counters
from farflung.schema import keys
from farflung.schema.errors import ReplacedError
from farflung.schema.messages import Heartbeat
from farflung.schema.settings import Settings
from farflung.transport.bus.interface import Cursors
from farflung.transport.runtime import Worker

RETRY_S = 0.3
SHORTEST_BEAT_S = 0.02


class Contact:
    """Each thread's turn returns the seconds until its next."""

    def __init__(
        self,
        ledger: Ledger,
        channel: Channel,
        cursors: Cursors,
        name: str,
        incarnation: int,
        counters: Counters,
        settings: Callable[[], Settings],
        tell: Tell,
    ) -> None:
        self._ledger, self._channel, self._cursors, self._timing = ledger, channel, cursors, ledger.runtime.timing
        self._name, self._incarnation = name, incarnation
        self._counters, self._settings, self._tell = counters, settings, tell
        self._workers: dict[e.Duty, Worker] = {}

    def start(self) -> None:
        self._spawn("poll", self._poll, self._timing.poll_s)
        self._spawn("heartbeat", self._beat, RETRY_S)
        self._spawn("listen", self._listen, RETRY_S)

    def _spawn(self, duty: e.Duty, turn: Callable[[], float], retry_s: float) -> None:
        failed = report_failures(self._tell, duty)

        def reporting() -> float:
            try:
                return turn()
            except Exception as error:
                failed(error)
                return retry_s

        self._workers[duty] = self._ledger.runtime.spawn(duty, reporting)

    def hurry(self, duty: e.Duty) -> None:
        if worker := self._workers.get(duty):  # one that is not there yet is about to take its first turn
            worker.wake()

    def _listen(self) -> float:
        messages = self._channel.listen(self._cursors, self._timing.listen_s)
        self._tell(e.Received(tuple(message for message in messages if not isinstance(message, Heartbeat))))
        return 0.0

    def _beat(self) -> float:
        settings, pace = self._settings(), self._counters.pace()
        delay_s = min(self._timing.longest_beat_s, settings.learner_timeout_s / 4)
        for report in self._tell(e.HeartbeatDue(pace)):
            assert isinstance(report, Report)
            self._channel.report(report.heartbeat, report.post)
            self._tell(e.HeartbeatSent(report.heartbeat, report.post))
            if report.heartbeat.state in ("ready", "active"):  # its steps are the synchronizer's clock
                interval_s = settings.sync_every * pace.step_s
                delay_s = min(delay_s, max(SHORTEST_BEAT_S, interval_s / self._timing.beats_per_interval))
        return delay_s

    def _poll(self) -> float:
        if not self._tell(e.PollDue()):
            return self._timing.poll_s
        self._ledger.fence.check()
        control = self._ledger.control()
        if self._ledger.store.exists(keys.claim(self._name, self._incarnation + 1)):
            raise ReplacedError(
                f"a newer process has joined as {self._name!r}; give each learner its own FARFLUNG_LEARNER"
            )
        self._tell(e.Polled(control))
        return self._timing.poll_s

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop()
        self._channel.bus.close()
