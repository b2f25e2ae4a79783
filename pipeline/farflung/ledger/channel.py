"""A run's messages on a bus. Whatever cannot be read is skipped, since anything that matters is repeated."""

import logging
from typing import TypeVar, get_args

from farflung.ledger.buses.address import RedisLocator
from farflung.ledger.buses.fallback import FallbackBus
from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.errors import CorruptError, NewerFormatError
from farflung.schema.messages import Announcement, Heartbeat, Lease
from farflung.schema.wire import Frozen, pack, unpack
from farflung.transport.bus.interface import Bus, Cursors

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Frozen)

PROGRESS = "progress"
"""The stream that learners write."""
ANNOUNCEMENTS = "announcements"
"""The stream that synchronizers and admin commands write."""
LEARNERS = "learners"
SYNCHRONIZERS = "synchronizers"
DISMISSALS = "dismissals"
"""The board on which a fleet posts the tickets of the jobs that are to leave."""

LEASE_S = 2.0
"""A synchronizer that has not renewed its lease for this long loses its fragments."""


def folder_of(name: str) -> str:
    return keys.LEARNERS if name in (PROGRESS, LEARNERS) else keys.SERVICES


class Channel:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._warned = False

    @classmethod
    def open(cls, url: str | None, ledger: Ledger, timeout_s: float = 2.5) -> "Channel":
        """Without a URL, the bucket says where Redis is."""
        return cls(FallbackBus(ledger, RedisLocator(ledger, url, timeout_s), folder_of))

    def _marked(self, message: M) -> M:
        reason = self.bus.slow_path
        return message.model_copy(update={"slow_path": reason[:1000]}) if reason else message

    def report(self, heartbeat: Heartbeat, post: bool) -> None:
        """`post` also leaves it on the board, for the status and for synchronizers that start later."""
        message = self._pack(self._marked(heartbeat))
        self.bus.send(PROGRESS, message)
        if post:
            self.bus.post(LEARNERS, heartbeat.learner, message)

    def announce(self, message: Announcement) -> None:
        self.bus.send(ANNOUNCEMENTS, self._pack(message))

    def renew(self, lease: Lease) -> Lease:
        """Returns it as the others will see it."""
        lease = self._marked(lease)
        self.bus.post(SYNCHRONIZERS, lease.synchronizer, self._pack(lease))
        return lease

    def listen(self, cursors: Cursors, wait_s: float) -> list[Heartbeat | Announcement]:
        kinds = {PROGRESS: (Heartbeat,), ANNOUNCEMENTS: get_args(Announcement)}
        messages = (self._parse(data, *kinds[stream]) for stream, data in self.bus.read(cursors, wait_s))
        return [message for message in messages if message is not None]

    def learners(self) -> list[tuple[float, Heartbeat]]:
        """Each learner's last posted heartbeat, with its age in seconds."""
        return self._board(LEARNERS, Heartbeat)

    def leases(self) -> list[tuple[float, Lease]]:
        """The leases that have not run out, with their ages in seconds."""
        return [(age_s, lease) for age_s, lease in self._board(SYNCHRONIZERS, Lease) if age_s < LEASE_S]

    def _board(self, board: str, kind: type[M]) -> list[tuple[float, M]]:
        posts = ((age_s, self._parse(data, kind)) for _, (age_s, data) in sorted(self.bus.board(board).items()))
        return [(age_s, message) for age_s, message in posts if message is not None]

    def _pack(self, message: Frozen) -> bytes:
        return pack(message)

    def _parse(self, data: bytes, *kinds: type[M]) -> M | None:
        try:
            return unpack(data, *kinds)
        except (CorruptError, NewerFormatError) as error:
            if not self._warned:
                self._warned = True
                log.warning("skipping messages on the bus that cannot be read: %s", error)
            return None
