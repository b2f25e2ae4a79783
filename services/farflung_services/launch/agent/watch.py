"""What an agent can learn of the run. An outage makes it know nothing, and decide nothing."""

import time
from contextlib import suppress

from farflung.ledger.channel import DISMISSALS, Channel
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import AccessError, UnavailableError
from farflung.schema.messages import Heartbeat
from farflung.transport.store.interface import QUICK
from farflung_services.launch.agent.post import Post

LONGEST_OUTAGE_S = 3600.0
"""A job that cannot start for this long gives its machines back."""
RETRY_S = 2.0


class Watch:
    def __init__(self, post: Post, redis: str) -> None:
        self._post, self._redis = post, redis
        self._ledger: Ledger | None = None
        self._channel: Channel | None = None

    @property
    def ledger(self) -> Ledger:
        self._ledger = self._ledger or Ledger.open(None, QUICK)
        return self._ledger

    @property
    def channel(self) -> Channel:
        self._channel = self._channel or Channel.open(self._redis, self.ledger)
        return self._channel

    def ended(self, finished: bool = False) -> bool:
        """Whether the run is stopping, or else whether it has `finished` too. Raises if the run is gone."""
        with suppress(UnavailableError):
            self.ledger.fence.check()
            if (control := self.ledger.control()).end and finished:
                genesis = self.ledger.genesis()
                return control.finished(len(genesis.hashes) if genesis else 0)
            return control.end is not None
        return False

    def wait_for_run(self, longest_s: float = LONGEST_OUTAGE_S) -> bool:
        """Until the store and Redis answer, or the run has ended. Returns whether they answered at once."""
        until, at_once = time.monotonic() + longest_s, True
        while not self.ended():
            try:
                self.ledger.control()
                self.channel.leases()
                break
            except UnavailableError as error:
                if time.monotonic() > until:
                    raise
                if at_once:
                    self._post.say(f"farflung: {error}. Waiting for it")
            at_once = False
            if not self._post.rest(RETRY_S):
                break
        return at_once

    def heartbeats(self) -> list[tuple[float, Heartbeat]]:
        with suppress(UnavailableError):
            return self.channel.learners()
        return []

    def dismissed(self) -> bool:
        with suppress(UnavailableError, AccessError):  # a Redis of the user's own may not allow this board
            return self._post.orders.ticket in self.channel.bus.board(DISMISSALS)
        return False
