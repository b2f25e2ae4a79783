"""The faults of the seeded simulation, as hooks on each process's link. In a storm any request can fail in any way."""

from collections import Counter

from farflung.schema.errors import UnavailableError
from farflung_services.simulator.harness.links import Link

RISKS = {"create": 15, "write": 3, "delete": 3}
"""A crash or a freeze is likelier around the writes that matter most."""
USUAL_RISKS = {"store": 0.2, "bus": 0.05}
RULED_AS = {"read": "read", "write": "write", "create": "write", "delete": "delete", "listen": "listen"}
RULED_AS |= dict.fromkeys(("send", "tail", "post", "board", "unpost"), "redis")


class Faults:
    def __init__(self, clock):
        self.clock, self.random = clock, clock.random
        self.rules = []
        """Lasting faults. Each is called with a process, "read", "write", "delete", "listen" or "redis", and a key."""
        self.severity = 0.0
        self.down_until = {"store": 0.0, "bus": 0.0}
        self.counts = Counter()
        self._damaged = Counter()

    def link(self):
        link = Link()
        link.before += [self._travel, self._on_arrival]
        link.after += [self._travel, self._on_reply]
        return link

    def strikes(self, name, chance):
        if self.severity and self.random.random() < chance * self.severity:
            self.counts[name] += 1
            return True
        return False

    def _travel(self, request):
        process, seconds = request.process, 0.001 + 0.019 * self.random.random()
        if self.severity:
            risk = RISKS.get(request.operation, USUAL_RISKS[request.service])
            if self.strikes("crash", 0.001 * risk):
                process.kill()
            elif self.strikes("freeze", 0.002 * risk):
                process.freeze(self.random.uniform(1, 5))
            if self.strikes("delay", 0.005):
                seconds = self.random.uniform(0.3, 3)
        process.sleep(seconds)

    def _on_arrival(self, request):
        service = request.service
        if self.clock.now < self.down_until[service] or (self.severity and self.strikes(f"{service} error", 0.03)):
            raise UnavailableError(f"the {service} did not answer")
        if self.rules and request.operation in RULED_AS:
            for rule in list(self.rules):
                rule(request.process, RULED_AS[request.operation], request.key)
        if request.operation == "send":
            request.copies = 0 if self.strikes("message lost", 0.1) else 1 + self.strikes("message repeated", 0.05)

    def _on_reply(self, request):
        if not self.severity:
            return
        if self.strikes(f"{request.service} reply lost", 0.15 if request.operation in RISKS else 0.03):
            raise UnavailableError(f"the {request.service}'s reply was lost")
        # An object that is damaged three times running counts as lost, which is no longer a fault in transit.
        reader, data = (request.process, request.key), request.reply
        if request.operation != "read" or not data or self._damaged[reader] >= 2:
            return
        # Most damage to a contribution stops its decoding, so it takes many tries to find any that would pass.
        if self.strikes("damage", 0.3 if request.key.startswith("contributions/") else 0.04):
            self._damaged[reader] += 1
            at = self.random.randrange(len(data))
            flipped = bytes([data[at] ^ 1 << self.random.randrange(8)])
            request.reply = data[:at] + (flipped + data[at + 1 :] if self.random.random() < 0.7 else b"")
