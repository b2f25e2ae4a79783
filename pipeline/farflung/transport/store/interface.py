"""The interface of an object store, with the retries that every kind shares."""

import io
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, TypeVar

from farflung.schema.errors import CorruptError, NotFoundError, UnavailableError
from farflung.transport.runtime import Runtime
from farflung.transport.store.retention import Retention

T = TypeVar("T")

PART_BYTES = 8 << 20
CONNECTIONS_PER_OBJECT = 4
MOST_CONNECTIONS = 16
POOLED_CONNECTIONS = 512
"""That a client keeps open, once it has needed them: enough for a large synchronizer's transfers together."""


def connections_for(cores: int) -> int:
    """A synchronizer's transfers at once, and its connections for each. Larger machines have faster links."""
    return max(CONNECTIONS_PER_OBJECT, min(MOST_CONNECTIONS, 2 * cores))


@dataclass(frozen=True)
class Patience:
    """How long a client tries."""

    attempts: int = 5
    retry_for_s: float = 5.0
    """No attempt beyond the second starts later than this."""
    connect_s: float = 3.0
    read_s: float = 15.0
    """The longest that a transfer may stand still, in either direction."""


QUICK = Patience(attempts=2, retry_for_s=1.0, connect_s=1.5, read_s=2.0)
"""For those who have a person waiting."""


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: float
    """By the store's own clock, so only good for comparing entries."""


@dataclass(frozen=True)
class Stamp:
    """Tells one write of an object from any other, a copy of the same bytes included. Every client sees the same."""

    time: float
    """Unix seconds, by the store's own clock."""
    tag: str = ""


class MissingError(NotFoundError):
    def __init__(self, key: str) -> None:
        super().__init__(f"the store has no object {key}")


def check_size(key: str, size: int, limit: int) -> None:
    if size > limit:
        raise CorruptError(f"{key} holds {size:,} bytes, and its layout allows {limit:,}")


class Store(ABC):
    """Keys are relative to the run. A kind of store implements single attempts, and raises Farflung's errors."""

    endpoint = ""
    """The URL of the service that holds it, without credentials. Empty for a local store."""
    connections = CONNECTIONS_PER_OBJECT
    """How many parts of one large object travel at once."""

    def __init__(self, url: str, patience: Patience, runtime: Runtime | None = None) -> None:
        self.url, self.patience = url, patience
        self._runtime = runtime or Runtime()
        self._traffic: Counter[str] = Counter()
        self._counting = threading.Lock()

    def _count(self, **amounts: int) -> None:
        with self._counting:
            self._traffic.update(amounts)

    def take_traffic(self) -> dict[str, int]:
        """The requests and bytes since the last call, as a bill counts them. Retries are left out."""
        with self._counting:
            traffic, self._traffic = self._traffic, Counter()
        return dict(traffic)

    def get(self, key: str, limit: int) -> bytes:
        file = io.BytesIO()
        self.download(key, file, limit)
        return file.getvalue()

    def download(self, key: str, file: IO[bytes], limit: int) -> None:
        """Replace the file's contents with an object of at most `limit` bytes, and rewind it."""

        def attempt() -> None:
            file.seek(0)
            file.truncate()
            self._download(key, file, limit)
            size = file.seek(0, io.SEEK_END)
            self._count(reads=max(0, size - 1) // PART_BYTES, bytes_read=size)
            file.seek(0)

        self._count(reads=1)
        self._retry(attempt)

    def put(self, key: str, data: bytes | IO[bytes]) -> None:
        file = io.BytesIO(data) if isinstance(data, bytes) else data
        size = file.seek(0, io.SEEK_END)

        def attempt() -> None:
            file.seek(0)
            self._upload(key, file, size)

        self._count(writes=1 if size <= PART_BYTES else 2 - -size // PART_BYTES, bytes_written=size)
        self._retry(attempt)

    def create(self, key: str, data: bytes) -> bool:
        """Write a small object unless the key exists, and say whether the store now holds ours.

        `data` must be unique to the caller, because of this race:
            our write lands, and its reply is lost
            we try again, and are told that the key exists
            only reading it back tells our own write from a rival's
        If this raises, the outcome is unknown.
        """

        def attempt() -> bool:
            if self._create(key, data):
                return True
            standing = io.BytesIO()
            try:
                self._download(key, standing, len(data))
            except CorruptError:
                return False
            except MissingError as error:
                raise UnavailableError(f"{self.url} is still settling a race for {key}") from error
            return standing.getvalue() == data

        self._count(writes=1, bytes_written=len(data))
        return self._retry(attempt)

    def exists(self, key: str) -> bool:
        self._count(reads=1)
        return self._retry(lambda: self._exists(key))

    def stamp(self, key: str) -> Stamp:
        """Raises `MissingError` if there is no such object."""
        self._count(reads=1)
        return self._retry(lambda: self._stamp(key))

    def entries(self, prefix: str) -> list[Entry]:
        """Everything under a prefix that is empty or ends in a slash, in key order."""
        self._count(writes=1)
        return sorted(self._retry(lambda: self._entries(prefix)), key=lambda entry: entry.key)

    def folders(self) -> list[str]:
        """The names of the folders at the top, in order."""
        self._count(writes=1)
        return sorted(self._retry(self._folders))

    def _folders(self) -> set[str]:
        return {entry.key.partition("/")[0] for entry in self._entries("") if "/" in entry.key}

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            self._retry(lambda: self._delete(keys))

    def sweep(self, older_than_s: float) -> None:
        """Discard what writers that died left half written."""
        self._retry(lambda: self._sweep(time.time() - older_than_s))

    def honours_create_only(self, key: str) -> bool:
        """Some stores accept the condition and ignore it, so try it on a key that nothing else uses."""
        try:
            self.create(key, b"first")
            return not self._retry(lambda: self._create(key, b"second"))
        except NotImplementedError:
            return False
        finally:
            self.delete([key])

    def retention(self) -> list[Retention]:
        """The settings under which deleting frees nothing. Raises `AccessError` if the credentials may not ask."""
        return self._retry(self._retention)

    def _retention(self) -> list[Retention]:
        return []

    def _retry(self, attempt: Callable[[], T]) -> T:
        runtime, started = self._runtime, self._runtime.now()
        for number in range(1, self.patience.attempts):
            try:
                return attempt()
            except UnavailableError:
                if number > 1 and runtime.now() - started > self.patience.retry_for_s:
                    raise
            jitter = int(runtime.nonce()[:2], 16) / 255
            runtime.sleep(0.05 * 2**number * (0.5 + jitter / 2))
        return attempt()

    def _in_parallel(self, part: Callable[[int], None], starts: range) -> None:
        """Daemon threads and not an executor, whose threads would hold up the exit of the process."""
        errors: list[Exception] = []

        def work(share: range) -> None:
            try:
                for start in share:
                    if not errors:
                        self._retry(lambda: part(start))  # noqa: B023
            except Exception as error:
                errors.append(error)

        count = min(len(starts), self.connections)
        threads = [threading.Thread(target=work, args=(starts[n::count],), daemon=True) for n in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]

    @abstractmethod
    def _download(self, key: str, file: IO[bytes], limit: int) -> None: ...

    @abstractmethod
    def _upload(self, key: str, file: IO[bytes], size: int) -> None: ...

    @abstractmethod
    def _create(self, key: str, data: bytes) -> bool:
        """False if the key exists. Raises `NotImplementedError` if the store says that it cannot do this."""

    @abstractmethod
    def _exists(self, key: str) -> bool: ...

    @abstractmethod
    def _stamp(self, key: str) -> Stamp: ...

    @abstractmethod
    def _entries(self, prefix: str) -> list[Entry]: ...

    @abstractmethod
    def _delete(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    def _sweep(self, before: float) -> None: ...
