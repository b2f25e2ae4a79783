"""The bus on Redis: a stream for each stream, and a hash for each board."""

import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.sentinel import MasterNotFoundError

from farflung.schema.errors import AccessError, FarflungError, UnavailableError
from farflung.transport.bus.connections import connector
from farflung.transport.bus.interface import Bus, Cursors
from farflung.transport.redaction import redact
from farflung.transport.tls import certificate_fault

STREAM_LENGTH = 2000
_BATCH = 200
_RECOVER_EVERY_S = 1.0
_CLOCK_GOOD_FOR_S = 3.0
_ROLE_GOOD_FOR_S = 3.0
_STAMP = struct.Struct("<d")
_NOT_PRIMARY = (redis.ReadOnlyError, redis.exceptions.MasterDownError, redis.BusyLoadingError)


class RedisBus(Bus):
    """No call is retried here: a retry can duplicate or skip, and everything that matters is repeated anyway."""

    def __init__(self, url: str, namespace: str | Callable[[], str], timeout_s: float = 2.5) -> None:
        """A namespace that is a function may change, which to a reader looks like a flush."""
        self.url = redact(url)
        self._namespace = namespace if callable(namespace) else lambda: namespace
        self._connect = connector(url, timeout_s)
        self.client: Any = self._connect()
        self._reconnecting = threading.Lock()
        self._role_known_at = time.monotonic()
        self._longest_wait_s = timeout_s / 2  # a read that blocks past the socket's timeout would look like an outage
        self._recover_at = 0.0
        self._clock: tuple[float, float] | None = None
        """The bus's time when it last told it, and our own."""

    @property
    def _prefix(self) -> str:
        return f"farflung:{{{self._namespace()}}}:"  # the braces keep a run's keys in one cluster slot

    @contextmanager
    def translated(self) -> Iterator[None]:
        client = self.client
        try:
            yield
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise AccessError(
                f"Redis at {self.url} refused us ({type(error).__name__}); "
                "check the user and password in FARFLUNG_REDIS, or else FARFLUNG_REDIS_USER and "
                "FARFLUNG_REDIS_PASSWORD, and that user's ACL"
            ) from None
        except (redis.ResponseError, redis.BusyLoadingError) as error:
            self._reconnect(client)
            raise self._turned_down(error) from None
        except (redis.RedisError, OSError) as error:
            self._clock = None  # the next server to answer may have another
            raise self._unreachable(error) from None
        finally:
            if client is not self.client:
                client.connection_pool.disconnect(inuse_connections=False)

    def _reconnect(self, old: Any) -> None:
        """Give up all of a client's connections. One that is in use closes when its call ends.

        A managed Redis fails over like this:
            the address starts to lead to the new primary
            the old primary becomes a replica, and keeps its open connections
            on those it refuses every write for ever, and may answer reads with stale data
        """
        with self._reconnecting:
            if self.client is old:
                self.client, self._clock = self._connect(), None

    def _leave_a_replica(self) -> None:
        """A replica refuses no read, so a client that has not written lately asks the server for its role."""
        if time.monotonic() - self._role_known_at >= _ROLE_GOOD_FOR_S:
            self._role_known_at, client = time.monotonic(), self.client
            with self.translated(), suppress(redis.ResponseError):  # not every server or user has INFO
                if client.info("replication").get("role") == "slave":
                    self._reconnect(client)

    def _turned_down(self, error: Exception) -> UnavailableError:
        if isinstance(error, _NOT_PRIMARY):
            return UnavailableError(
                f"Redis at {self.url} is a replica, or is still loading its data ({type(error).__name__}); "
                "unless a failover or a restart is under way, give FARFLUNG_REDIS the address of the primary"
            )
        return UnavailableError(
            f"Redis at {self.url} turned a command down ({type(error).__name__}); check that it is a primary "
            "of version 7 or later with free memory, and the database number in FARFLUNG_REDIS"
        )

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
        self._role_known_at = time.monotonic()

    def tail(self, *streams: str) -> Cursors:
        self._leave_a_replica()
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
            stream = key.decode().rpartition(":")[2]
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
        self._role_known_at = time.monotonic()

    def board(self, board: str) -> dict[str, tuple[float, bytes]]:
        self._leave_a_replica()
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

    def forget_all(self) -> None:
        """Delete every key of the namespace, as far as this user may look for them."""
        with self.translated(), suppress(redis.exceptions.NoPermissionError):
            if found := list(self.client.scan_iter(match=f"{self._prefix}*", count=10_000)):
                self.client.delete(*found)

    def close(self) -> None:
        self.client.connection_pool.disconnect(inuse_connections=False)


def _seconds(clock: tuple[int, int]) -> float:
    return clock[0] + clock[1] / 1e6


def _number(entry_id: bytes) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split(b"-")))
