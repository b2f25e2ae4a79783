"""A run's services on this machine: a bus unless one is given, synchronizers, and the admin service."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import FarflungError, UnavailableError
from farflung.transport.bus.redis_bus import RedisBus
from farflung_services.admin.access import AccessTokens
from farflung_services.admin.api import create_app
from farflung_services.admin.server import Server
from farflung_services.local import bus
from farflung_services.local.processes import Child, signals_as_exits
from farflung_services.status.observer import BUS_TIMEOUT_S, Observer

_BUS_START_S = 60.0


@dataclass
class Stack:
    observer: Observer
    redis: str = field(repr=False)
    logs: Path
    dashboard: str = field(repr=False)
    tokens: AccessTokens
    bus: Child | None = None
    children: list[Child] = field(default_factory=list)

    def spawn(self, name: str, *arguments: str, threads: int | None = None) -> Child:
        environment = {"FARFLUNG_STORE": self.observer.ledger.store.url, "FARFLUNG_REDIS": self.redis}
        environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        child = Child(name, arguments, environment, self.logs)
        self.children.append(child)
        child.start()
        return child

    def check(self) -> None:
        for child in self.children:
            child.check()

    def kill(self) -> None:
        for child in reversed(self.children):
            child.kill()


def require_bus(redis: str) -> None:
    with closing((channel := Channel(RedisBus(redis, "probe"))).bus):
        channel.leases()


@contextmanager
def local_stack(
    ledger: Ledger, redis: str | None, logs: Path, admin_port: int, bus_port: int = 0, keep_token: bool = False
) -> Iterator[Stack]:
    """The bus and the admin service, running. Whatever is spawned on it is killed on the way out."""
    tokens = AccessTokens.from_environment(bus.HOST)
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FarflungError(f"cannot create {logs}: {error.strerror}; run this in a writable directory") from None
    if keep_token:
        tokens = tokens.kept_in(logs / ".admin-token")
    try:
        bus_port = 0 if redis else bus.free_port(bus_port)
    except OSError:
        raise UnavailableError(f"cannot listen on port {bus_port}; choose another --bus-port") from None
    url = redis or f"redis://{bus.HOST}:{bus_port}"
    with ExitStack() as exits:
        exits.enter_context(signals_as_exits())
        observer = Observer(ledger, Channel.open(url, ledger, BUS_TIMEOUT_S))
        exits.callback(observer.close)
        app = create_app(observer, tokens)
        try:
            server = Server(app, bus.HOST, admin_port)
        except UnavailableError:
            server = Server(app, bus.HOST, 0)
        exits.enter_context(server)
        stack = Stack(observer, url, logs, tokens.address(server.url), tokens)
        exits.callback(stack.kill)
        if not redis:
            stack.bus = stack.spawn("bus", "bus", str(bus_port))
            _await_bus(stack)
        yield stack


def _await_bus(stack: Stack) -> None:
    deadline = time.monotonic() + _BUS_START_S
    while stack.observer.listen().state != "ok":
        stack.check()
        if time.monotonic() > deadline:
            raise UnavailableError(f"the embedded bus did not start; see {stack.logs / 'bus.log'}, or give --redis")
        time.sleep(0.05)
