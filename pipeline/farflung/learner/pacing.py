"""When a learner sends and adopts: on call in decoupled mode, and at fixed steps in lockstep."""

import math

from farflung.learner.exchange import Exchange
from farflung.learner.lane import Lane
from farflung.learner.mover import Mover


class Decoupled:
    def __init__(self, exchange: Exchange, mover: Mover) -> None:
        self._exchange, self._mover = exchange, mover
        self.due_step: float = math.inf
        """When to look again even if nothing has happened."""

    def enter(self) -> None:
        """The model has just been overwritten."""

    def last_call(self, lane: Lane) -> int:
        """The call that a leaving learner's work answers, if any."""
        call = lane.call
        return call.call if call and call.base == lane.adopted.version else 0

    def advance(self) -> bool:
        """Do what is due at this step, and say whether training may go on."""
        exchange, mover = self._exchange, self._mover
        self.due_step = math.inf
        for lane in exchange.lanes:
            if lane.behind and not mover.adopt([lane]):
                exchange.attention = True
            elif call := self.last_call(lane):
                self._answer(lane, call)
        return True

    def _answer(self, lane: Lane, call: int) -> None:
        latest = lane.latest
        if latest and latest.in_flight:
            return
        if latest and latest.call == call:
            # A round that an outage holds up should merge the work done meanwhile, not overwrite it.
            stale_at = lane.steps_at + 2 * latest.steps + self._exchange.control.settings.sync_every
            if self._exchange.accounts.steps < stale_at:
                self.due_step = min(self.due_step, stale_at)
                return
        if not self._mover.send(lane, call):
            self._exchange.attention = True


class Lockstep(Decoupled):
    """Slot s of a fragment is sent when the run's clock reads s·H plus its phase, and adopted `overlap` later."""

    def enter(self) -> None:
        lanes, interval = self._exchange.lanes, self._exchange.control.settings.sync_every
        self._slots = [lane.commit.slot + 1 for lane in lanes]
        self._sent: set[int] = set()
        clock = min(interval * (max(self._slots) - 1), min(map(self._due, lanes)) - 1)
        self._offset = clock - self._exchange.accounts.steps
        self._exchange.accounts.slots = tuple(self._slots)
        self.due_step = 0

    def last_call(self, lane: Lane) -> int:
        return self._slots[lane.index]

    def _due(self, lane: Lane) -> int:
        """The clock reading of the lane's next event."""
        settings = self._exchange.control.settings
        sends_at = self._slots[lane.index] * settings.sync_every + settings.phase(lane.index, len(self._slots))
        return sends_at + (settings.overlap_steps if lane.index in self._sent else 0)

    def advance(self) -> bool:
        exchange, mover = self._exchange, self._mover
        while True:
            # Every learner takes events in this order, and sends before it waits, so none waits for a waiter.
            lane = min(exchange.lanes, key=lambda lane: (self._due(lane), lane.index in self._sent))
            self.due_step = self._due(lane) - self._offset
            for other in (exchange.lanes[index] for index in self._sent):
                if other.latest is None and not other.behind:
                    mover.send(other, self._slots[other.index])
            if self.due_step > exchange.accounts.steps or (lane.index not in self._sent and not mover.steps(lane)):
                return True
            if not self._take(lane):
                return False

    def _take(self, lane: Lane) -> bool:
        slot = self._slots[lane.index]
        if lane.index not in self._sent:
            if not self._mover.send(lane, slot):
                return False
            self._sent.add(lane.index)
            return True
        # Any new version ends the wait, even one for an earlier slot, since it makes our contribution late.
        if not (self._mover.adopt([lane]) if lane.behind else lane.abandoned_call >= slot):
            return False
        self._slots[lane.index] = max(lane.adopted.slot, lane.abandoned_call)
        # A learner that the run has passed by jumps to where the others are.
        self._offset = max(self._offset, self._due(lane) - self._exchange.accounts.steps)
        self._slots[lane.index] += 1
        self._sent.discard(lane.index)
        self._exchange.accounts.slots = tuple(self._slots)
        self._exchange.beat()
        return True
