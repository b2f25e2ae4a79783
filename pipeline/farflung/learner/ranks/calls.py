"""Running a method on other ranks. Every rank has the same objects, and the leader decides what they do.

An *order* runs on each rank's script thread, which alone may touch the model. A *request* runs in the background.
With one rank, both are plain calls.
"""

import functools
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple, cast

import torch

from farflung.learner.ranks.mailbox import LEADER, Mailbox, RankGoneError
from farflung.learner.ranks.marshalling import Handles, describe, revive
from farflung.learner.ranks.sums import Sums
from farflung.schema.errors import FarflungError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
A = TypeVarTuple("A")

_ORDER, _DONE, _REQUEST, _REPLY, _FORGET, _SUM = range(6)


def collective(method: F) -> F:
    """Called on the leader, it is an order to every rank. Its object needs `calls`, and must be attached to them."""

    @functools.wraps(method)
    def ordered(self: Any, *args: Any) -> Any:
        return self.calls.order(self, method, args)

    return cast(F, ordered)


class Calls:
    def __init__(self, group: Any, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self.handles = Handles(rank == LEADER, size == 1)
        self.gone: set[int] = set()
        self._targets: dict[str, object] = {}
        self._orders: queue.SimpleQueue[tuple[int, Any, threading.Event] | None] = queue.SimpleQueue()
        self._last_order: threading.Event | None = None
        """Set once the script's thread has carried out every order so far."""
        self._ordered = False
        self._lock, self._serials = threading.Lock(), itertools.count()
        self._awaited: dict[int, tuple[int, Future[Any]]] = {}
        self._servers: list[threading.Thread] = []
        self.sums = Sums(rank, size, lambda to, content: self._send([to], _SUM, content))
        self._mailbox: Mailbox | None = None
        self._mailbox = Mailbox(group, self._deliver) if size > 1 else None

    def attach(self, target: object) -> None:
        self._targets[type(target).__name__] = target

    def _send(self, ranks: Sequence[int], *message: Any) -> None:
        data = self.handles.pack(message) if ranks else b""
        for rank in ranks:
            if rank in self.gone or self._mailbox is None:
                raise RankGoneError(rank)
            self._mailbox.send(rank, data)

    def order(self, target: object, method: Callable[..., T], args: Sequence[Any]) -> T:
        """The leader does not wait for the others. Within an order, every rank makes the further calls itself."""
        outer = self._ordered
        if self._rank == LEADER and not outer:
            self._send(range(1, self._size), _ORDER, [type(target).__name__, method.__name__, args])
        self._ordered = True
        try:
            with torch.no_grad():
                return method(target, *args)
        finally:
            self._ordered = outer

    def lead(self, work: Callable[[], Any]) -> Any:
        """The leader does `work`, and the others follow its orders. All get its result, or its error."""
        if self._rank != LEADER:
            return self._follow()
        try:
            result = work()
        except Exception as error:
            for rank in range(1, self._size):
                with suppress(RankGoneError):
                    self._send([rank], _DONE, [describe(error), None])
            raise
        self._forget_dropped()
        self._send(range(1, self._size), _DONE, [None, result])
        return result

    def _follow(self) -> Any:
        while order := self._orders.get():
            kind, content, done = order
            try:
                if kind == _DONE:
                    if content[0]:
                        raise revive(*content[0])
                    return content[1]
                with suppress(FarflungError):  # it was agreed, so the leader has it too, and decides what follows
                    self._run(*content)
            finally:
                done.set()
        self._orders.put(None)
        raise RankGoneError(LEADER)

    def _run(self, target: str, method: str, args: Sequence[Any]) -> Any:
        return getattr(self._targets[target], method)(*args)

    def on(self, rank: int, method: Callable[[*A], T], *args: *A) -> T:
        """Wait for a request to one rank."""
        return method(*args) if rank == self._rank else cast(T, self._request(rank, method, args).result())

    def everywhere(self, method: Callable[[*A], T], *args: *A) -> list[T]:
        """Wait for a request to every rank."""
        futures = {rank: self._request(rank, method, args) for rank in range(self._size) if rank != self._rank}
        try:
            own = method(*args)
        finally:
            wait(futures.values())  # they use the handles until then
        return [futures[rank].result() if rank in futures else own for rank in range(len(futures) + 1)]

    def _request(self, rank: int, method: Any, args: Sequence[Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._awaited[serial := next(self._serials)] = (rank, future)
        try:
            self._forget_dropped()
            self._send([rank], _REQUEST, [serial, [type(method.__self__).__name__, method.__name__, args]])
        except RankGoneError as error:
            self._settle(serial, error, None)
        return future

    def _forget_dropped(self) -> None:
        with self._lock:
            dropped = self.handles.take_dropped()
        if dropped:
            self._send(range(1, self._size), _FORGET, dropped)

    def _settle(self, serial: int, error: Exception | None, result: Any) -> None:
        with self._lock:
            _, future = self._awaited.pop(serial, (0, Future()))
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)

    def _deliver(self, sender: int, data: memoryview | None) -> None:
        if data is None:
            self._lose(sender)
            return
        kind, content = self.handles.unpack(data)
        if kind in (_ORDER, _DONE):
            self._last_order = threading.Event()
            self._orders.put((kind, content, self._last_order))
        elif kind == _SUM:
            self.sums.receive(sender, *content)
        elif kind == _FORGET:
            self.handles.forget(content)
        elif kind == _REPLY:
            serial, error, result = content
            self._settle(serial, error and revive(error[0], f"on rank {sender}: {error[1]}", RuntimeError), result)
        else:
            after = self._last_order if sender == LEADER else None
            server = threading.Thread(target=self._serve, args=(sender, *content, after), daemon=True)
            server.start()
            with self._lock:
                self._servers = [*filter(threading.Thread.is_alive, self._servers), server]

    def _serve(self, sender: int, serial: int, call: Sequence[Any], after: threading.Event | None) -> None:
        # The leader orders an adoption, finishes its own, and requests that the next update be applied.
        # Without this wait, the update could change our published copy while our script still adopts it.
        if after:
            after.wait()
        try:
            reply = [serial, None, self._run(*call)]
        except Exception as error:
            reply = [serial, describe(error), None]
        with suppress(RankGoneError):
            self._send([sender], _REPLY, reply)

    def _lose(self, rank: int) -> None:
        with self._lock:
            self.gone.add(rank)
            unanswered = [serial for serial, (asked, _) in self._awaited.items() if asked == rank]
        for serial in unanswered:
            self._settle(serial, RankGoneError(rank), None)
        self.sums.lose(rank)
        if rank == LEADER:
            self._orders.put(None)

    def close(self) -> None:
        mailbox, self._mailbox = self._mailbox, None
        if mailbox:
            mailbox.close()
        for server in self._servers:
            server.join(0.25)
