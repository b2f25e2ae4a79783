"""The bus: streams of messages, and boards on which each writer keeps its latest one. It may forget anything."""

import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.sentinel import MasterNotFoundError

from farflung.core.errors import AccessError, FarflungError, UnavailableError
from farflung.transport.connections import connect
from farflung.transport.tls import certificate_fault
from farflung.transport.urls import redact

STREAM_LENGTH = 2000
_BATCH = 200
_RECOVER_EVERY_S = 1.0
_CLOCK_GOOD_FOR_S = 3.0
_STAMP = struct.Struct("<d")

Cursors = dict[str, bytes]
"""Where a reader is in each stream. `Bus.read` moves them."""


class Bus(ABC):
    url: str

    @abstractmethod
    def send(self, stream: str, message: bytes) -> None: ...

    @abstractmethod
    def tail(self, *streams: str) -> Cursors:
        """Cursors that will see what is sent from now on."""

    @abstractmethod
    def read(self, cursors: Cursors, wait_s: float) -> list[tuple[str, bytes]]:
        """The next messages with their streams, waiting at most `wait_s` for the first."""

    @abstractmethod
    def post(self, board: str, name: str, message: bytes) -> None: ...

    @abstractmethod
    def board(self, board: str) -> dict[str, tuple[float, bytes]]:
        """Each name's message with its age in seconds, by the bus's own clock."""

    @abstractmethod
    def unpost(self, board: str, names: Sequence[str]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class RedisBus(Bus):
    """No call is retried here: a retry can duplicate or skip, and everything that matters is repeated anyway."""

    def __init__(self, url: str, namespace: str, timeout_s: float = 2.5) -> None:
        self.url = redact(url)
        self._prefix = f"farflung:{{{namespace}}}:"  # the braces keep a run's keys in one cluster slot
        self.client: Any = connect(url, timeout_s)
        self._longest_wait_s = timeout_s / 2  # a read that blocks past the socket's timeout would look like an outage
        self._recover_at = 0.0
        self._clock: tuple[float, float] | None = None
        """The bus's time when it last told it, and our own."""

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise AccessError(
                f"Redis at {self.url} refused us ({type(error).__name__}); "
                "check the user and password in FARFLUNG_REDIS, and that user's ACL"
            ) from None
        except redis.ResponseError as error:
            raise UnavailableError(
                f"Redis at {self.url} turned a command down ({type(error).__name__}); check that it is a primary "
                "of version 7 or later with free memory, and the database number in FARFLUNG_REDIS"
            ) from None
        except (redis.RedisError, OSError) as error:
            self._clock = None  # the next server to answer may have another
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> FarflungError:
        if fault := certificate_fault(str(error)):
            remedy = fault.remedy or "add ?ssl_ca_certs=FILE to its URL"
            return AccessError(f"the TLS certificate of Redis at {self.url} {fault.cause}; {remedy}")
        if not isinstance(error, MasterNotFoundError):
            return UnavailableError(
                f"cannot reach Redis at {self.url} ({type(error).__name__}); check that it runs, and FARFLUNG_REDIS "
                "(rediss:// for TLS)"
            )
        if "AuthenticationError" in str(error) or "NoPermissionError" in str(error):
            return AccessError(
                f"the Sentinels at {self.url} refused us; check sentinel_username and sentinel_password in "
                "FARFLUNG_REDIS"
            )
        return UnavailableError(
            f"no Sentinel at {self.url} names a working primary; unless a failover is under way, check that they run, "
            "and the name after sentinel= in FARFLUNG_REDIS"
        )

    def send(self, stream: str, message: bytes) -> None:
        with self.translated():
            self.client.xadd(self._prefix + stream, {"m": message}, maxlen=STREAM_LENGTH, approximate=True)

    def tail(self, *streams: str) -> Cursors:
        with self.translated():
            pipeline = self.client.pipeline(transaction=False)
            for stream in streams:
                pipeline.xrevrange(self._prefix + stream, count=1)
            newest = pipeline.execute()
        return {stream: entries[0][0] if entries else b"0-0" for stream, entries in zip(streams, newest, strict=True)}

    def read(self, cursors: Cursors, wait_s: float) -> list[tuple[str, bytes]]:
        if time.monotonic() >= self._recover_at:  # so that a busy stream cannot hide a stuck one
            self._recover(cursors)
        with self.translated():
            wanted = {self._prefix + stream: cursor for stream, cursor in cursors.items()}
            block_ms = max(1, int(min(wait_s, self._longest_wait_s) * 1000))
            replies = self.client.xread(wanted, count=_BATCH, block=block_ms) or ()
        messages = []
        for key, entries in replies:
            stream = key.decode().removeprefix(self._prefix)
            for cursors[stream], fields in entries:
                messages.append((stream, (fields or {}).get(b"m", b"")))
        if not messages:
            self._recover(cursors)
        return messages

    def _recover(self, cursors: Cursors) -> None:
        """After a flush or a failover, new ids can lie below a cursor, which would then see nothing ever again."""
        for stream, newest in self.tail(*cursors).items():
            if _number(newest) < _number(cursors[stream]):
                cursors[stream] = b"0-0"
        self._recover_at = time.monotonic() + _RECOVER_EVERY_S

    def post(self, board: str, name: str, message: bytes) -> None:
        """Each post also reads the clock for the next, since a far learner's notices wait behind its round trips."""
        with self.translated():
            clock = self._clock
            if clock is None or time.monotonic() - clock[1] > _CLOCK_GOOD_FOR_S:
                clock = (_seconds(self.client.time()), time.monotonic())
            post = _STAMP.pack(clock[0] + time.monotonic() - clock[1]) + message
            _, told = self.client.pipeline(transaction=False).hset(self._prefix + board, name, post).time().execute()
            self._clock = (_seconds(told), time.monotonic())

    def board(self, board: str) -> dict[str, tuple[float, bytes]]:
        with self.translated():
            posts, clock = self.client.pipeline(transaction=False).hgetall(self._prefix + board).time().execute()
        return {
            name.decode(errors="replace"): (abs(_seconds(clock) - _STAMP.unpack_from(post)[0]), post[_STAMP.size :])
            for name, post in posts.items()
            if len(post) >= _STAMP.size
        }

    def unpost(self, board: str, names: Sequence[str]) -> None:
        if names:
            with self.translated():
                self.client.hdel(self._prefix + board, *names)

    def forget(self, *names: str) -> None:
        """Delete streams and boards."""
        with self.translated():
            self.client.delete(*(self._prefix + name for name in names))

    def close(self) -> None:
        self.client.connection_pool.disconnect(inuse_connections=False)


def _seconds(clock: tuple[int, int]) -> float:
    return clock[0] + clock[1] / 1e6


def _number(entry_id: bytes) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split(b"-")))
