"""Reaching a run's store and bus when a process starts. Machines and services come up in any order."""

import logging
import os
from collections.abc import Callable
from typing import TypeVar

from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import AccessError, UnavailableError
from farflung.transport.runtime import Runtime
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import open_store, redis_url

log = logging.getLogger(__name__)
T = TypeVar("T")

ABSENCE_S = 20.0
"""Long enough for a restart or a failover, and short enough for a wrong address to be reported soon."""
_RETRY_S = 0.5


def ride_out(attempt: Callable[[], T], runtime: Runtime, deadline: float) -> T:
    """Try until the deadline while a service is away. Any other error needs a person, and is raised at once."""
    said = False
    while True:
        try:
            return attempt()
        except UnavailableError as error:
            if (left_s := deadline - runtime.now()) <= 0:
                raise
            if not said:
                log.warning("%s. Waiting up to %.0f s for it", error, left_s)
            said = True
        runtime.sleep(min(_RETRY_S, left_s))


def connect(
    store: str | os.PathLike[str] | None, redis: str | None, timeout_s: float | None = None
) -> tuple[Ledger, Channel]:
    """The store has answered by the time that this returns. `timeout_s` can only shorten the wait."""
    runtime, quick = Runtime(), open_store(store, QUICK)
    deadline = runtime.now() + min(ABSENCE_S, ABSENCE_S if timeout_s is None else timeout_s)
    ride_out(lambda: Ledger(quick), runtime, deadline)
    ledger = ride_out(lambda: Ledger.open(store), runtime, deadline)
    channel = Channel.open(redis_url(redis), ledger)
    ride_out(channel.leases, runtime, deadline)
    if redis_url(redis) and isinstance(channel.bus.error, AccessError):  # a mistake, which the slow path would hide
        raise channel.bus.error
    return ledger, channel
