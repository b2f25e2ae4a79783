"""The other synchronizers, and which fragments that leaves to this one."""

from collections import deque
from collections.abc import Collection

from farflung.ledger.channel import LEASE_S, Channel
from farflung.protocol.coordinator.sharing import inheritance, share_fragments
from farflung.schema.errors import ConflictError
from farflung.schema.messages import Lease
from farflung.transport.runtime import Runtime

SHORTEST_LEASE_S = 1.0
GAPS_A_LEASE = 3
"""A lease lasts this many times the longest recent gap between two renewals."""
FEWEST_GAPS, RECENT_GAPS = 8, 200


class Peers:
    """Leases are remembered until they run out, so a bus that forgets them does not set off a scramble.

    A silent lease lasts for the longer of the time that it names and our own. Load on either machine, or on Redis,
    delays renewals and so lengthens the wait.
    """

    def __init__(self, channel: Channel, runtime: Runtime, follows: bool = False) -> None:
        self._channel, self._runtime, self._follows = channel, runtime, follows
        self._seen: dict[str, tuple[float, Lease]] = {}
        self._renewed_at: float | None = None
        self._gaps: deque[float] = deque(maxlen=RECENT_GAPS)
        self._inheritance: tuple[object, list[int]] = (None, [])

    def _lasts_s(self) -> float:
        steady = len(self._gaps) >= FEWEST_GAPS
        return min(LEASE_S, max(SHORTEST_LEASE_S, GAPS_A_LEASE * max(self._gaps))) if steady else LEASE_S

    def _ends_at(self, renewed_at: float, lease: Lease) -> float:
        return renewed_at + min(LEASE_S, max(self._lasts_s(), lease.lasts_s))

    def renew(self, lease: Lease) -> None:
        try:
            lease = self._channel.renew(lease.model_copy(update={"lasts_s": self._lasts_s()}))
            leases = self._channel.leases()
        except Exception:
            self._seen = {name: (self._runtime.now(), other) for name, (_, other) in self._seen.items()}
            raise
        now = self._runtime.now()
        if self._renewed_at is not None:
            self._gaps.append(now - self._renewed_at)
        self._renewed_at = now
        seen = self._seen | {other.synchronizer: (now - age_s, other) for age_s, other in leases}
        seen[lease.synchronizer] = (now, lease)
        self._seen = {name: entry for name, entry in seen.items() if now < self._ends_at(*entry)}

    def next_renewal_s(self) -> float:
        """It also looks at the moment when a lease would run out."""
        usual_s, tick_s = self._runtime.timing.renew_s, self._runtime.timing.tick_s
        soonest_s = min(self._ends_at(*entry) for entry in self._seen.values()) - self._runtime.now()
        return min(usual_s, max(0.0, soonest_s) + tick_s)

    def to_follow(self, name: str, fragments: int) -> list[int]:
        capacities = {other: lease.capacity for other, (_, lease) in self._seen.items()}
        if self._follows and self._inheritance[0] != (fragments, capacities):
            self._inheritance = ((fragments, capacities), inheritance(fragments, capacities, name))
        return self._inheritance[1]

    def share(self, name: str, fragments: int, held: Collection[int]) -> set[int]:
        """What falls to `name`, and what it holds that falls to nobody."""
        leases = [lease for _, lease in self._seen.values()]
        last_resort = share_fragments(fragments, {lease.synchronizer: lease.reserve for lease in leases})
        owners = last_resort | share_fragments(fragments, {lease.synchronizer: lease.capacity for lease in leases})
        owners |= share_fragments(fragments, {one.synchronizer: one.capacity for one in leases if not one.slow_path})
        mine = {index for index, owner in owners.items() if owner == name}
        return mine or {index for index in held if index not in owners}

    def require_alone(self) -> None:
        """Wait out the lease of one that has just died, and refuse if it is renewed."""
        for wait_s in (LEASE_S, 0.0):
            others = [lease.synchronizer for _, lease in self._channel.leases()]
            if not others:
                return
            self._runtime.sleep(wait_s)
        raise ConflictError(
            f"synchronizer {others[0]} is running, and this run was created with single_synchronizer; stop it first"
        )
