"""A run's services on this machine: a bus unless one is given, synchronizers, and the admin service."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import FarflungError, UnavailableError
from farflung.transport.bus.redis_bus import RedisBus
from farflung_services.admin.access import AccessTokens
from farflung_services.admin.api import create_app
from farflung_services.admin.notifier import notifying
from farflung_services.admin.server import Server
from farflung_services.local import bus
from farflung_services.local.supervisor import PYTHON, Child
from farflung_services.status.observer import BUS_TIMEOUT_S, Observer


@dataclass
class Stack:
    observer: Observer
    redis: str = field(repr=False)
    logs: Path
    dashboard: str = field(repr=False)
    tokens: AccessTokens
    bus: Child | None = None
    children: list[Child] = field(default_factory=list)

    def spawn(self, name: str, *command: str, threads: int | None = None) -> Child:
        env = os.environ | {"FARFLUNG_STORE": self.observer.ledger.store.url, "FARFLUNG_REDIS": self.redis}
        env |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        child = Child(name, command, env, partial(_append, self.logs / f"{name}.log"))
        self.children.append(child)
        return child

    def kill(self) -> None:
        for child in reversed(self.children):
            child.stop()


def _append(log: Path, line: str) -> None:
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)  # someone may have cleared the logs away meanwhile
        with log.open("a", encoding="utf-8") as file:
            print(line, file=file)


def require_bus(redis: str) -> None:
    with closing(RedisBus(redis, "probe")) as probe:
        Channel(probe).leases()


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
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # each unwinds the stack, as Ctrl-C does
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                before = signal.signal(number, lambda caught, _: sys.exit(128 + caught))
                exits.callback(signal.signal, number, before)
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
            stack.bus = stack.spawn("bus", *PYTHON, bus.__name__, str(bus_port))
            stack.bus.wait_until(lambda: observer.listen().state == "ok")
        with notifying(observer):
            yield stack
