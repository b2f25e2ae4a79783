"""The synchronizer's periodic clean-up."""

import logging
from collections.abc import Callable, Mapping

from apscheduler.schedulers.background import BackgroundScheduler

from farflung.core.control import Control
from farflung.core.errors import FarflungError
from farflung.core.roster import KEPT_ABSENT
from farflung.ledger.channel import LEARNERS, LEASE_S, SYNCHRONIZERS, Channel
from farflung.ledger.cleanup import Cleaner
from farflung.ledger.ledger import Ledger
from farflung.transport.runtime import Outage

log = logging.getLogger(__name__)

PAYLOADS_S = 2.0
STRAYS_S = 30.0


class Housekeeping:
    """`view` gives the control state and the version of each fragment that this synchronizer owns."""

    def __init__(
        self, ledger: Ledger, channel: Channel, author: str, view: Callable[[], tuple[Control, Mapping[int, int]]]
    ) -> None:
        self._cleaner, self._channel, self._view = Cleaner(ledger, author), channel, view
        self._cleaned: dict[int, object] = {}
        self._scheduler = BackgroundScheduler(timezone="UTC", logger=_quiet_logger())

    def start(self) -> None:
        for job, seconds in ((self.payloads, PAYLOADS_S), (self.strays, STRAYS_S)):
            outage = Outage(log, "clean-up", "Clean-up will try again")
            self._scheduler.add_job(_attempt, "interval", (job, outage), seconds=seconds, misfire_grace_time=None)
        self._scheduler.start()

    def stop(self) -> None:
        if self._scheduler.running:
            self._scheduler.shutdown(wait=False)

    def payloads(self) -> None:
        """Listing costs money, so a fragment is looked at only when something may have become garbage."""
        control, versions = self._view()
        keep = control.settings.keep_versions
        state = {index: (version, keep, *control.checkpoints) for index, version in versions.items() if version > keep}
        if changed := [index for index in state if state[index] != self._cleaned.get(index)]:
            self._cleaner.fragments(changed)
        self._cleaned = dict(state)

    def strays(self) -> None:
        """What belongs to no fragment is cleaned up by the owner of the first."""
        control, versions = self._view()
        if 0 not in versions:
            return
        bus, timeout_s = self._channel.bus, control.settings.learner_timeout_s
        posts = sorted(self._channel.learners(), key=lambda post: post[0])
        absent = [progress.learner for age_s, progress in posts if age_s >= timeout_s or progress.state == "left"]
        bus.unpost(LEARNERS, absent[KEPT_ABSENT:])
        bus.unpost(SYNCHRONIZERS, [name for name, (age_s, _) in bus.board(SYNCHRONIZERS).items() if age_s > LEASE_S])
        live = {progress.learner for _, progress in posts} - set(absent)
        self._cleaner.strays(live if posts else None)  # an empty board may only have been flushed


def _attempt(job: Callable[[], None], outage: Outage) -> None:
    try:
        job()
    except FarflungError as error:
        outage.failed(error)
    else:
        outage.worked()


def _quiet_logger() -> logging.Logger:
    """APScheduler reports every run, and every run that a slow one made it skip."""
    logging.getLogger("apscheduler.executors.default").setLevel(logging.ERROR)
    logger = log.getChild("scheduler")
    logger.setLevel(logging.ERROR)
    return logger
