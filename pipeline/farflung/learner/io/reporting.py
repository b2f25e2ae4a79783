"""How background work reports to the protocol."""

import logging
from collections.abc import Callable

from farflung.learner.ranks.mailbox import RankGoneError
from farflung.protocol.learner import events as e
from farflung.protocol.learner.actions import Action
from farflung.schema.errors import FarflungError
from farflung.transport.runtime import Jobs, Runtime

log = logging.getLogger(__name__)

Tell = Callable[[e.Event], list[Action]]
"""Hands an event over, and returns the actions that are the caller's own to carry out."""


def report_failures(tell: Tell, duty: e.Duty, retried: bool = True) -> Callable[[Exception], None]:
    def failed(error: Exception) -> None:
        if isinstance(error, RankGoneError):  # the script's thread finds that out for itself
            return
        if not retried or not isinstance(error, FarflungError):
            log.error("unexpected error in the background exchange", exc_info=error)
        tell(e.Failed(duty, error, retried))

    return failed


def awaited_jobs(runtime: Runtime, name: str, threads: int, tell: Tell, duty: e.Duty) -> Jobs:
    """Jobs whose outcome the protocol waits for. One that raises, and so reports none, ends the script."""
    return Jobs(runtime, name, threads, report_failures(tell, duty, retried=False))
