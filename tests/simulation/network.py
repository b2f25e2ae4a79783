"""A store and a bus in memory. Every call takes time, and in a storm any call can fail in any way."""

from collections import Counter, defaultdict
from contextlib import contextmanager

from farflung.core.errors import UnavailableError
from farflung.transport.bus import Bus
from farflung.transport.store import Entry, MissingError, Patience, Store, check_size


class Network:
    def __init__(self, clock):
        self.clock, self.random = clock, clock.random
        self.objects = {}
        self.streams = defaultdict(list)
        self.boards = defaultdict(dict)
        self.sent = 0
        self.severity = 0.0
        self.down_until = {"store": 0.0, "bus": 0.0}
        self.faults = Counter()

    def fault(self, name, chance):
        if self.severity and self.random.random() < chance * self.severity:
            self.faults[name] += 1
            return True
        return False

    def _travel(self, process, risk):
        if self.fault("crash", 0.001 * risk):
            process.dead = True
        elif self.fault("freeze", 0.002 * risk):
            process.frozen_until = self.clock.now + self.random.uniform(1, 5)
        slow = self.fault("delay", 0.005)
        self.clock.block(self.random.uniform(0.3, 3) if slow else self.random.uniform(0.001, 0.02))

    @contextmanager
    def call(self, process, service, risk=0.2):
        """`risk` makes a crash or a freeze likelier around the writes that matter most."""
        self._travel(process, risk)
        if self.clock.now < self.down_until[service] or self.fault(f"{service} error", 0.03):
            raise UnavailableError(f"the {service} did not answer")
        try:
            yield
        finally:
            self._travel(process, risk)
        if self.fault(f"{service} reply lost", 0.03 if risk < 1 else 0.15):
            raise UnavailableError(f"the {service}'s reply was lost")

    def flush(self):
        self.streams.clear()
        self.boards.clear()


class MemoryStore(Store):
    def __init__(self, network, process):
        super().__init__("memory", Patience(), process)
        self._network, self._objects = network, network.objects
        self._damaged = Counter()

    def _call(self, risk=0.2):
        return self._network.call(self._runtime, "store", risk)

    def _download(self, key, file, limit):
        with self._call():
            if key not in self._objects:
                raise MissingError(key)
            data = self._objects[key][1]
        check_size(key, len(data), limit)
        # An object that is damaged three times running counts as lost, which is no longer a fault in transit.
        if self._damaged[key] < 2 and self._network.fault("damage", 0.04):
            self._damaged[key] += 1
            at = self._network.random.randrange(len(data))
            flipped = bytes([data[at] ^ 1 << self._network.random.randrange(8)])
            data = data[:at] + (flipped + data[at + 1 :] if self._network.random.random() < 0.7 else b"")
        file.write(data)

    def _upload(self, key, file, size):
        with self._call(risk=3):
            self._objects[key] = (self._network.clock.now, file.read())

    def _create(self, key, data):
        with self._call(risk=15):
            entry = (self._network.clock.now, data)
            return self._objects.setdefault(key, entry) is entry

    def _exists(self, key):
        with self._call():
            return key in self._objects

    def _entries(self, prefix):
        with self._call():
            return [Entry(key, len(data), at) for key, (at, data) in self._objects.items() if key.startswith(prefix)]

    def _delete(self, keys):
        with self._call(risk=3):
            for key in keys:
                self._objects.pop(key, None)

    def _sweep(self, before):
        """Nothing is ever half written here."""


class Observed(MemoryStore):
    """The store as the checks see it: at once, and without faults."""

    @contextmanager
    def _call(self, risk=0.0):
        severity, self._network.severity = self._network.severity, 0.0
        yield
        self._network.severity = severity

    def _download(self, key, file, limit):
        if key not in self._objects:
            raise MissingError(key)
        file.write(self._objects[key][1])


class MemoryBus(Bus):
    url = "memory"

    def __init__(self, network, process):
        self._network, self._process = network, process

    def _call(self):
        return self._network.call(self._process, "bus", risk=0.05)

    def send(self, stream, message):
        network = self._network
        with self._call():
            for _ in range(0 if network.fault("message lost", 0.1) else 1 + network.fault("message repeated", 0.05)):
                network.sent += 1
                network.streams[stream].append((network.sent, message))
            del network.streams[stream][:-100]

    def tail(self, *streams):
        with self._call():
            return dict.fromkeys(streams, self._network.sent)

    def read(self, cursors, wait_s):
        streams = self._network.streams

        def arrived():
            return any(streams[name] and streams[name][-1][0] > cursor for name, cursor in cursors.items())

        if not arrived():
            self._network.clock.block(wait_s, arrived)
        with self._call():
            found = sorted((n, name, data) for name in cursors for n, data in streams[name] if n > cursors[name])
        cursors.update({name: number for number, name, _ in found})
        return [(name, data) for _, name, data in found]

    def post(self, board, name, message):
        with self._call():
            self._network.boards[board][name] = (self._network.clock.now, message)

    def board(self, board):
        with self._call():
            now = self._network.clock.now
            return {name: (now - at, message) for name, (at, message) in self._network.boards[board].items()}

    def unpost(self, board, names):
        with self._call():
            for name in names:
                self._network.boards[board].pop(name, None)

    def close(self):
        """There is no connection."""
