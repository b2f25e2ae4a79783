"""What an agent can learn of the run. During an outage it knows nothing, and so decides nothing."""

import time
from contextlib import suppress
from functools import cached_property

from farflung.ledger.channel import DISMISSALS, Channel
from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.errors import AccessError, UnavailableError
from farflung.schema.messages import Heartbeat
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import redis_url
from farflung_services.launch.agent.context import JobContext
from farflung_services.launch.stage import Stage, read_stage

OUTAGES = (UnavailableError, AccessError)
"""A refusal can pass too, as when a token has expired and is about to be replaced."""
LONGEST_OUTAGE_S, LONGEST_REFUSAL_S = 3600.0, 600.0
"""A job that cannot start for this long gives its machines back."""
RETRY_S = 2.0


class RunMonitor:
    def __init__(self, context: JobContext, redis: str | None = None) -> None:
        self._context, self.redis = context, redis_url(redis)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.open(None, QUICK)

    @cached_property
    def channel(self) -> Channel:
        return Channel.open(self.redis, self.ledger)

    def stage(self) -> Stage:
        """Raises if the run is gone."""
        with suppress(*OUTAGES):
            self.ledger.fence.check()
            return read_stage(self.ledger)
        return Stage.TRAINING

    def wait_for_run(self) -> bool:
        """Until the store answers, or the run has ended. Returns whether it answered at once."""
        began_at, at_once = time.monotonic(), True
        while self.stage() == Stage.TRAINING:
            try:
                self.ledger.control()
                break
            except OUTAGES as error:
                longest_s = LONGEST_REFUSAL_S if isinstance(error, AccessError) else LONGEST_OUTAGE_S
                if time.monotonic() - began_at > longest_s:
                    raise
                if at_once:
                    self._context.say(f"farflung: {error}. Waiting for it")
            at_once = False
            if not self._context.rest(RETRY_S):
                break
        return at_once

    def joins(self, learner: str) -> int:
        """How often it has joined. That takes all its nodes, so each finds the same number before a start."""
        with suppress(*OUTAGES):
            return self.ledger.chain_end(lambda number: keys.claim(learner, number), 0)
        return 0

    def heartbeats(self) -> list[tuple[float, Heartbeat]]:
        with suppress(*OUTAGES):
            return self.channel.learners()
        return []

    def dismissed(self) -> bool:
        with suppress(*OUTAGES):
            return self._context.spec.ticket in self.channel.bus.board(DISMISSALS)
        return False
