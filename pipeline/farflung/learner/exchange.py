"""A learner's background contact with the run: it listens, sends heartbeats, and polls the store."""

import logging
import math
import threading
from collections.abc import Sequence

from farflung.core import keys
from farflung.core.control import Control
from farflung.core.errors import ConflictError, FarflungError, NewerFormatError, ReplacedError, UnavailableError
from farflung.core.messages import Abandoned, Amended, Call, Committed, Progress, Pulse
from farflung.core.records import Tally
from farflung.core.tokens import Counter, Estimate
from farflung.learner.accounts import Accounts
from farflung.learner.downloads import Downloads
from farflung.learner.lane import Lane
from farflung.ledger.channel import ANNOUNCEMENTS, Channel
from farflung.ledger.ledger import Ledger
from farflung.transport.runtime import Outage

log = logging.getLogger(__name__)

LISTEN_S = 0.5
POLL_S = 1.0
POST_S = 1.0
RETRY_S = 0.3
BEATS_PER_INTERVAL = 16
SILENT_S = 10.0


def _present_count(channel: Channel) -> Tally:
    """The synchronizers' count, and what the learners in it have reported since."""
    counter = Counter()
    for _, lease in channel.leases():
        counter.absorb(lease.tally)
    for _, progress in channel.learners():
        if progress.learner in counter.counted:
            counter.hear(progress)
    return counter.tally(counter.counted)


class Exchange:
    """Background threads leave what they learn here and in the lanes, and raise `attention`."""

    def __init__(
        self, ledger: Ledger, channel: Channel, name: str, region: str, lanes: Sequence[Lane], pinned: bool
    ) -> None:
        self.ledger, self.runtime, self.name, self.lanes = ledger, ledger.runtime, name, lanes
        self._channel, self._region = channel, region
        self._cursors = channel.bus.tail(ANNOUNCEMENTS)
        self.control = ledger.control()
        tally = _present_count(channel)
        self.incarnation = ledger.claim(name)
        self.accounts = Accounts(self.runtime.now())
        self.estimate = Estimate(name, self.incarnation)
        self._counting = threading.Lock()
        self.attention = True
        self.changed = threading.Event()
        self.fatal: FarflungError | None = None
        self.refusal: FarflungError | None = None
        """The last error from a store that answers, such as a denied request or a damaged object."""
        self.reported = ""
        """The state in the last heartbeat that went out."""
        self._serial = self._polls = 0
        self._posted_at = -math.inf
        self._pulse_at = self.runtime.now()
        self._told: dict[int, int] = {}
        meanwhile = "Training goes on, and merges when that is mended"
        self._store, self._bus = Outage(log, "the store", meanwhile), Outage(log, "Redis", meanwhile)
        self._synchronizer = Outage(log, "a synchronizer", meanwhile)
        self.count(Tally(epoch=self.control.epoch, total=self.control.tokens))
        self.count(tally)
        self.downloads = Downloads(ledger, self.accounts, pinned, self._downloaded, self.failed)
        self._poller = self.runtime.spawn("poll", self._poll)
        self._heart = self.runtime.spawn("heartbeat", self._beat)
        self._listener = self.runtime.spawn("listen", self._listen)

    def notify(self) -> None:
        self.attention = True
        self.changed.set()

    def beat(self) -> None:
        self._heart.wake()

    def count(self, tally: Tally) -> None:
        with self._counting:
            self.estimate.absorb(tally)

    def restore_counts(self, steps: int, tokens: int) -> None:
        with self._counting:
            self.estimate.start_from(tokens)
            self.accounts.steps, self.accounts.tokens = steps, tokens

    def failed(self, error: Exception) -> None:
        """Where every background error ends up. Only one that no retry can mend stops the script."""
        if isinstance(error, ConflictError | NewerFormatError | ReplacedError):
            self.fatal = error
        elif isinstance(error, UnavailableError):
            self._store.failed(error)
        elif isinstance(error, FarflungError):
            if not self.refusal:
                log.warning("%s. Trying again", error)
            self.refusal = error
        else:
            log.error("unexpected error in the background exchange", exc_info=error)
            self.fatal = FarflungError(f"the background exchange failed with {error!r}; restart this learner")
        self.notify()

    @property
    def problem(self) -> str:
        return self._store.problem or self._bus.problem or self._synchronizer.problem or str(self.refusal or "")

    def _downloaded(self, lane: Lane) -> None:
        self.count(lane.commit.tally)
        if any(contribution.merged for contribution in lane.sent):
            self.refusal = None
        if lane.commit.control > self.control.position:
            self._poller.wake()
        self.notify()

    def _listen(self) -> float:
        try:
            messages = self._channel.listen(self._cursors, LISTEN_S)
        except FarflungError:
            self._pulse_at = self.runtime.now()
            return RETRY_S  # the heartbeat reports it
        for message in messages:
            if isinstance(message, Pulse):
                self._pulse_at = self.runtime.now()
                self._synchronizer.worked()
                self.count(message.tally)
            elif isinstance(message, Amended) and message.position > self.control.position:
                self._poller.wake()
            elif isinstance(message, Call | Abandoned | Committed) and message.fragment < len(self.lanes):
                self._hear(self.lanes[message.fragment], message)
        if self.runtime.now() - self._pulse_at > SILENT_S and not self.control.finished(len(self.lanes)):
            self._synchronizer.failed("no synchronizer is running; start one with `farflung sync`")
        return 0.0

    def _hear(self, lane: Lane, message: Call | Abandoned | Committed) -> None:
        self.downloads.want(lane, message.version if isinstance(message, Committed) else message.base)
        if not isinstance(message, Committed) and lane.hear(message):
            self.notify()

    def _beat(self) -> float:
        accounts, now = self.accounts, self.runtime.now()
        if self.reported == "left":
            return POST_S
        # Rounds stop waiting for a learner that is leaving, so that must not go out ahead of its last notice.
        state = accounts.state
        if state == "leaving" and any(lane.uploading for lane in self.lanes):
            state = "active"
        notices = [
            notice
            for lane in self.lanes
            if (notice := lane.notice)
            and (notice.base >= lane.commit.version or self._told.get(lane.index) != notice.serial)
        ]
        self._serial += 1
        pace_s = accounts.pace_s(now)
        progress = Progress(
            learner=self.name,
            incarnation=self.incarnation,
            serial=self._serial,
            state=state,
            phase=accounts.phase,
            region=self._region,
            steps=accounts.steps,
            tokens=accounts.tokens,
            tokens_recorded=self.estimate.recorded,
            step_s=pace_s,
            tokens_per_s=accounts.tokens_per_step / pace_s if pace_s and state == "active" else 0.0,
            loss=accounts.loss if accounts.loss is not None and math.isfinite(accounts.loss) else None,
            notices=tuple(notices),
            slots=accounts.slots,
            totals=accounts.totals(now),
        )
        post = state != self.reported or state == "joining" or now - self._posted_at >= POST_S
        try:
            self._channel.report(progress, post)
        except FarflungError as error:
            self._bus.failed(error)
            return RETRY_S
        self._bus.worked()
        self._told |= {notice.fragment: notice.serial for notice in notices}
        self._posted_at = now if post else self._posted_at
        if state != self.reported:
            self.reported = state
            self.changed.set()
        settings = self.control.settings
        longest_s = min(0.5, settings.learner_timeout_s / 4)
        if state in ("joining", "paused", "leaving"):
            return longest_s
        return min(longest_s, max(0.02, settings.sync_every * accounts.step_s / BEATS_PER_INTERVAL))

    def _poll(self) -> float:
        """Slowly, for what the bus may have lost."""
        self._polls += 1
        try:
            self._follow(self.ledger.control())
            if self.ledger.store.exists(keys.claim(self.name, self.incarnation + 1)):
                raise ReplacedError(
                    f"a newer process has joined as {self.name!r}; give each learner its own FARFLUNG_LEARNER"
                )
        except FarflungError as error:
            self.failed(error)
            return POLL_S
        self._store.worked()
        for lane in self.lanes:
            waiting = lane.notice is not None and lane.notice.base >= lane.commit.version
            if waiting or lane.values is None or lane.index == self._polls % len(self.lanes):
                self.downloads.refresh(lane)
        return POLL_S

    def _follow(self, control: Control) -> None:
        if control.epoch > self.control.epoch:
            self.count(Tally(epoch=control.epoch, total=control.tokens))
        if control.position > self.control.position:
            self.control = control
            self.notify()

    def stop(self, wait_s: float) -> None:
        for worker in (self._listener, self._poller, self._heart):
            worker.stop()
        self.downloads.stop(wait_s)
        self._channel.bus.close()
