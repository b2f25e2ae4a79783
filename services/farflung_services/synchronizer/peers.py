"""The other synchronizers, and which fragments that leaves to this one."""

from collections.abc import Collection

from farflung.core.errors import ConflictError
from farflung.core.messages import Lease
from farflung.core.sharing import share_fragments
from farflung.ledger.channel import LEASE_S, Channel
from farflung.transport.runtime import Runtime


class Peers:
    """Leases are remembered until they run out, so a bus that forgets them does not set off a scramble."""

    def __init__(self, channel: Channel, runtime: Runtime) -> None:
        self._channel, self._runtime = channel, runtime
        self._seen: dict[str, tuple[float, int]] = {}

    def renew(self, lease: Lease) -> None:
        try:
            self._channel.renew(lease)
            leases = self._channel.leases()
        except Exception:
            self._seen = {name: (self._runtime.now(), capacity) for name, (_, capacity) in self._seen.items()}
            raise
        now = self._runtime.now()
        seen = self._seen | {other.synchronizer: (now - age_s, other.capacity) for age_s, other in leases}
        seen[lease.synchronizer] = (now, lease.capacity)
        self._seen = {name: entry for name, entry in seen.items() if now - entry[0] < LEASE_S}

    def share(self, name: str, fragments: int, held: Collection[int]) -> set[int]:
        """What falls to `name`, and what it holds that falls to nobody."""
        owners = share_fragments(fragments, {other: capacity for other, (_, capacity) in self._seen.items()})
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
