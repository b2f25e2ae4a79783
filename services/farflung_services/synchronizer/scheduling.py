"""Periodic jobs, behind an interface so that a simulation can run them on virtual time."""

import logging
from collections.abc import Callable
from typing import Protocol

from apscheduler.schedulers.background import BackgroundScheduler

log = logging.getLogger(__name__)


class Scheduler(Protocol):
    def every(self, seconds: float, job: Callable[[], None]) -> None:
        """Call `job` in the background at this interval, starting one interval from now."""

    def stop(self) -> None: ...


class WallClockScheduler:
    def __init__(self) -> None:
        # APScheduler reports every run, and every run that a slow one made it skip.
        for logger in (logging.getLogger("apscheduler.executors.default"), log):
            logger.setLevel(logging.ERROR)
        self._scheduler = BackgroundScheduler(timezone="UTC", logger=log)

    def every(self, seconds: float, job: Callable[[], None]) -> None:
        self._scheduler.add_job(job, "interval", seconds=seconds, misfire_grace_time=None)
        if not self._scheduler.running:
            self._scheduler.start()

    def stop(self) -> None:
        if self._scheduler.running:
            self._scheduler.shutdown(wait=False)
