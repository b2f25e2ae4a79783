"""A bus in memory, reached over a link."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, cast

from farflung.ledger.channel import Channel, M
from farflung.ledger.fence import Fence
from farflung.schema.wire import Frozen
from farflung.transport.bus.interface import Bus, Cursors
from farflung_services.simulator.harness.clock import Event, Process
from farflung_services.simulator.harness.links import Link, Operation, Request

Place = tuple[str, str]
"""A run's namespace, and the name of a stream or a board in it."""


class Broker:
    """Stands in for Redis."""

    def __init__(self) -> None:
        self.stream_length = 10_000
        self.streams: defaultdict[Place, deque[tuple[int, bytes]]] = defaultdict(
            lambda: deque(maxlen=self.stream_length)
        )
        """Messages with their numbers, which rise across all streams."""
        self.boards: defaultdict[Place, dict[str, tuple[float, bytes]]] = defaultdict(dict)
        self.sent = 0
        self._listeners: defaultdict[Place, dict[Event, None]] = defaultdict(dict)

    def append(self, stream: Place, message: bytes) -> None:
        self.sent += 1
        self.streams[stream].append((self.sent, message))
        for arrived in self._listeners.pop(stream, ()):
            arrived.set()

    def since(self, stream: Place, number: int) -> list[tuple[int, bytes]]:
        """The messages after this number, newest first."""
        return list(takewhile(lambda entry: entry[0] > number, reversed(self.streams[stream])))

    def wait(self, process: Process, streams: Sequence[Place], seconds: float) -> None:
        """Until the next message in any of these streams."""
        arrived = process.event()
        for stream in streams:
            self._listeners[stream][arrived] = None
        arrived.wait(seconds)
        for stream in streams:
            self._listeners[stream].pop(arrived, None)

    def flush(self) -> None:
        self.streams.clear()
        self.boards.clear()


class MemoryBus(Bus):
    """One process's client of a broker."""

    def __init__(self, broker: Broker, process: Process, link: Link, fence: Fence) -> None:
        self._broker, self._process, self._link, self._fence = broker, process, link, fence

    def _call(self, operation: Operation, key: str, serve: Callable[[Request], Any], data: bytes | None = None) -> Any:
        return self._link.call(Request(self._process, "bus", operation, key, data), serve)

    def _place(self, name: str) -> Place:
        return self._fence.namespace, name

    def send(self, stream: str, message: bytes) -> None:
        def serve(request: Request) -> None:
            for _ in range(request.copies):
                self._broker.append(self._place(stream), request.data)

        self._call("send", stream, serve, message)

    def tail(self, *streams: str) -> Cursors:
        return dict.fromkeys(streams, b"%d" % self._call("tail", "", lambda _: self._broker.sent))

    def read(self, cursors: Cursors, wait_s: float) -> list[tuple[str, bytes]]:
        def unread() -> list[tuple[int, str, bytes]]:
            return sorted(
                (number, name, message)
                for name, cursor in cursors.items()
                for number, message in self._broker.since(self._place(name), int(cursor))
            )

        def serve(_: Request) -> list[tuple[int, str, bytes]]:
            if found := unread():
                return found
            self._broker.wait(self._process, [self._place(name) for name in cursors], wait_s)
            return unread()

        found = self._call("listen", "", serve)
        cursors.update({name: b"%d" % number for number, name, _ in found})
        return [(name, message) for _, name, message in found]

    def post(self, board: str, name: str, message: bytes) -> None:
        def serve(request: Request) -> None:
            self._broker.boards[self._place(board)][name] = (self._process.clock.now, request.data)

        self._call("post", board, serve, message)

    def board(self, board: str) -> dict[str, tuple[float, bytes]]:
        def serve(_: Request) -> dict[str, tuple[float, bytes]]:
            now, posts = self._process.clock.now, self._broker.boards[self._place(board)]
            return {name: (now - at, message) for name, (at, message) in posts.items()}

        return dict(self._call("board", board, serve))

    def unpost(self, board: str, names: Sequence[str]) -> None:
        def serve(_: Request) -> None:
            for name in names:
                self._broker.boards[self._place(board)].pop(name, None)

        self._call("unpost", board, serve)

    def close(self) -> None:
        """There is no connection."""

    def find(self) -> Bus:
        return self

    def publish(self) -> None:
        """Every process knows where the broker is."""


class ObjectChannel(Channel):
    """Passes messages as the frozen objects that they are. That is faster, and they take none of a link's bandwidth."""

    def _pack(self, message: Frozen) -> bytes:
        return cast(bytes, message)

    def _parse(self, data: bytes, *kinds: type[M]) -> M | None:
        return cast(M, data)
