"""Killing the demo's processes and bringing them back."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farflung_services.local.processes import Child

DOWN_S = 2.0
REVIVALS = 3


@dataclass(frozen=True)
class Fault:
    progress: float
    victims: tuple[Child, ...]
    consequence: str


class Chaos:
    """Faults are spread over the token budget and not over time, so that a machine of any speed sees them all."""

    def __init__(self, learners: Sequence[Child], synchronizers: Sequence[Child], bus: Child | None) -> None:
        faults = [
            Fault(0.08, (learners[-1],), "the others train on"),
            Fault(0.20, (synchronizers[0],), "the other one takes over its fragments"),
            Fault(0.35, (bus,) if bus else (), "every message in it is lost, and the learners train on"),
            Fault(0.50, (learners[0],), "it will find its optimizer state in the store"),
            Fault(0.65, tuple(synchronizers), "the learners train on, and merge when one is back"),
        ]
        self._planned = deque(fault for fault in faults if fault.victims)
        self._restarts: dict[Child, float] = {}
        self._revivals: Counter[Child] = Counter()
        self.killed: list[str] = []

    def revive(self, child: Child, now: float) -> bool:
        """A process that starts while the bus is down exits. Any supervisor would try it again, and so do we."""
        if not self.killed or self._revivals[child] >= REVIVALS:
            return False
        self._revivals[child] += 1
        child.kill()
        self._restarts[child] = now + DOWN_S
        return True

    def advance(self, progress: float, now: float) -> Iterator[str]:
        """Do what is due, and say what that was."""
        for child in [child for child, due in self._restarts.items() if due <= now]:
            del self._restarts[child]
            child.start()
            yield f"restarted {child.name}"
        if self._planned and self._planned[0].progress <= progress < 1:
            fault = self._planned.popleft()
            for child in fault.victims:
                child.kill()
                self._restarts[child] = now + DOWN_S
                self.killed.append(child.name)
            yield f"killed {' and '.join(child.name for child in fault.victims)} with SIGKILL: {fault.consequence}"
