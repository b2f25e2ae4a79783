"""Redis as the fast path, and the bucket as the slow one.

    a process has failed to reach Redis for a second     it is stranded: it uses the bucket, and knocks
    a synchronizer sees the knock                        it uses both, and copies the stranded ones' posts to Redis
    a learner hears no synchronizer on Redis             it looks for their knock, and then uses both too
    Redis answers again                                  once no mailbox says that it is stranded, all leave the bucket

While Redis is well, only the synchronizers' look for a knock reaches the store.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from farflung.ledger.buses.bucket import DELAY_S, BucketBus
from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.errors import FarflungError, NotFoundError
from farflung.transport.bus.interface import Bus, Cursors
from farflung.transport.runtime import Worker
from farflung.transport.store.interface import Stamp

log = logging.getLogger(__name__)
T = TypeVar("T")

BLIP_S = 1.0
OVERLAP_S = 4.0
"""For which a process keeps to both paths after Redis has come back."""
SILENT_S = 3.0
WATCH_S, KNOCK_S = 2.0, 4.0
LOCATE_S = 30.0
GOODBYE_S = 1.5


class Locator(Protocol):
    def find(self) -> Bus:
        """The same object, for as long as Redis has not moved."""

    def publish(self) -> None:
        """Tell the others where it is."""


class FallbackBus(Bus):
    """A process takes part once it calls `tail`. One that only looks on starts no thread, and writes no mailbox."""

    def __init__(self, ledger: Ledger, locator: Locator, folder_of: Callable[[str], str]) -> None:
        self._ledger, self._locator, self._runtime, self._now = ledger, locator, ledger.runtime, ledger.runtime.now
        self._bucket = BucketBus(ledger, folder_of)
        self._redis: Bus | None = None
        self._failed_call: Callable[[Bus], object] = lambda bus: None
        self._takes_part = self._serves = self._is_published = self._was_stranded = self._closed = False
        self._failing_since = self._failed_at = self._retry_at = self._located_at = -math.inf
        self._knocked_at = self._watched_at = self._alert_until = -math.inf
        self._heard_at = math.inf
        self._knock: Stamp | None = None
        self._workers: dict[str, Worker] = {}

    @property
    def slow_path(self) -> str:
        return str(self.error) if self.error and self._is_stranded else ""

    @property
    def _is_stranded(self) -> bool:
        return self._failed_at - self._failing_since >= BLIP_S and self._now() - self._failed_at < OVERLAP_S + (
            math.inf if self.error else 0
        )

    @property
    def _uses_bucket(self) -> bool:
        return self._takes_part and (self._is_stranded or self._bucket.hears(stranded=True))

    # Redis.

    def _on_redis(self, call: Callable[[Bus], T]) -> T:
        """Nobody waits twice for a Redis that hangs."""
        if self.error and (self._is_stranded if self._takes_part else self._now() < self._retry_at):
            raise self.error.with_traceback(None)
        return self._attempt(call)

    def _attempt(self, call: Callable[[Bus], T]) -> T:
        began_at = self._now()
        try:
            if self._redis is None or self.error or (not self._takes_part and began_at > self._located_at + LOCATE_S):
                self._locate()
            assert self._redis
            result = call(self._redis)
        except FarflungError as error:
            now = self._now()
            if isinstance(error, NotFoundError):  # there is none to wait for
                self._failing_since = began_at - BLIP_S
            elif not self.error and began_at - self._failed_at > OVERLAP_S:
                self._failing_since = began_at
            self.error, self._failed_call, self._failed_at, self._retry_at = error, call, now, 2 * now - began_at
            self._wake()
            raise
        if began_at >= self._failed_at:
            self.error = None
        return result

    def _locate(self) -> None:
        found, self._located_at = self._locator.find(), self._now()
        old, self._redis = self._redis, found
        if old and old is not found:
            old.close()

    # The threads.

    def serve(self) -> None:
        self._serves = True
        self._start("watch", self._watch)

    def _start(self, name: str, turn: Callable[[], float]) -> None:
        if name not in self._workers and not self._closed:
            self._workers[name] = self._runtime.spawn(f"bus-{name}", turn)

    def _wake(self) -> None:
        if self._takes_part and self._is_stranded and not self._was_stranded:
            self._was_stranded = self._bucket.stranded = True
            log.warning("%s. Messages go through the bucket meanwhile, which is slower", self.error)
            self._start("watch", self._watch)
            self._open_bucket()

    def _open_bucket(self) -> None:
        for name, turn in (("write", self._write_mailbox), ("read", self._read_mailboxes)):
            self._start(name, turn)
        for worker in list(self._workers.values()):
            worker.wake()

    def _watch(self) -> float:
        now, is_starved = self._now(), self._now() - self._heard_at > SILENT_S
        with suppress(FarflungError):
            if self.slow_path:
                if now - self._knocked_at >= KNOCK_S and (self._serves or not self._bucket.hears(keys.SERVICES)):
                    self._knocked_at = now
                    self._ledger.upload(self._knock_key, self._runtime.nonce().encode())
            elif (self._serves or is_starved) and now - self._watched_at >= WATCH_S:
                self._watched_at = now
                self._answer_knock()
        with suppress(FarflungError):
            if self.slow_path:
                self._attempt(self._failed_call)  # that very call, since Redis may refuse some and take others
            elif is_starved or now - self._located_at > LOCATE_S:
                self._locate()
            if self._serves and not self.error and not self._is_published:
                self._locator.publish()
                self._is_published = True
        if self._was_stranded and not self._is_stranded:
            self._was_stranded = self._bucket.stranded = False
            log.warning("Redis is back")
        return WATCH_S / 2

    @property
    def _knock_key(self) -> str:
        return keys.on_bus(keys.LEARNERS, f"{self._ledger.fence.namespace}.knock")

    def _answer_knock(self) -> None:
        knock = self._ledger.store.stamp(self._knock_key)
        if knock != self._knock:
            self._knock, self._alert_until = knock, self._now() + 2 * KNOCK_S
            self._open_bucket()

    def _write_mailbox(self) -> float:
        self._bucket.flush()
        return self._pause_s

    def _read_mailboxes(self) -> float:
        if self._uses_bucket or self._now() < self._alert_until:
            for post in self._bucket.collect():
                if self._serves and not self.error:
                    with suppress(FarflungError):
                        self._attempt(lambda bus, post=post: bus.post(*post))  # type: ignore[misc]
        return self._pause_s

    @property
    def _pause_s(self) -> float:
        is_busy = self._uses_bucket or self._now() < self._alert_until
        return self._runtime.timing.bucket_s if is_busy else self._runtime.timing.idle_s

    # The bus.

    def _write(self, call: Callable[[Bus], None]) -> None:
        try:
            self._on_redis(call)
        except FarflungError as error:
            if self._uses_bucket:
                call(self._bucket)
            elif not isinstance(error, NotFoundError):
                raise
        else:
            if self._uses_bucket:
                with suppress(FarflungError):
                    call(self._bucket)

    def send(self, stream: str, message: bytes) -> None:
        self._write(lambda bus: bus.send(stream, message))

    def post(self, board: str, name: str, message: bytes) -> None:
        self._write(lambda bus: bus.post(board, name, message))

    def unpost(self, board: str, names: Sequence[str]) -> None:
        self._write(lambda bus: bus.unpost(board, names))

    def tail(self, *streams: str) -> Cursors:
        self._takes_part, self._heard_at, self._bucket.stranded = True, self._now(), False
        unknown = self._bucket.tail(*streams)
        self._wake()
        with suppress(FarflungError):
            return self._on_redis(lambda bus: bus.tail(*streams))
        return unknown

    def read(self, cursors: Cursors, wait_s: float) -> list[tuple[str, bytes]]:
        def read(bus: Bus) -> list[tuple[str, bytes]]:
            if not all(cursors.values()):
                cursors.update(bus.tail(*cursors))
            return bus.read(cursors, min(wait_s, self._runtime.timing.bucket_s / 2) if self._uses_bucket else wait_s)

        if self.slow_path:
            return self._bucket.read(cursors, wait_s)
        messages = self._on_redis(read)
        if messages:
            self._heard_at = self._now()
        elif self._now() - self._heard_at > SILENT_S:
            self._start("watch", self._watch)
        return messages + self._bucket.read(cursors, 0)

    def board(self, board: str) -> dict[str, tuple[float, bytes]]:
        try:
            posts = self._on_redis(lambda bus: bus.board(board))
        except FarflungError:
            if self._takes_part and not self._is_stranded:
                raise
            return self._bucket.board(board)
        if self._uses_bucket:
            with suppress(FarflungError):
                slow = self._bucket.board(board).items()
                posts |= {name: post for name, post in slow if post[0] + DELAY_S < posts.get(name, (math.inf,))[0]}
        return posts

    def close(self) -> None:
        """A last message, such as a goodbye, gets a moment to go out."""
        deadline = self._now() + GOODBYE_S
        while self._uses_bucket and self._bucket.unflushed and not self._closed and self._now() < deadline:
            self._runtime.sleep(self._runtime.timing.tick_s)
        self._closed = True
        for worker in list(self._workers.values()):
            worker.stop()
        self._bucket.close()
        if self._redis:
            self._redis.close()
