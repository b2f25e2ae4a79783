"""An object store in memory, reached over a link."""

from collections.abc import Callable, Sequence
from typing import IO, Any

from farflung.transport.store.interface import Entry, MissingError, Patience, Stamp, Store, check_size
from farflung_services.simulator.harness.clock import Process
from farflung_services.simulator.harness.links import Link, Operation, Request

Bucket = dict[str, tuple[float, bytes]]
"""Each object's time of writing and its bytes."""


class MemoryStore(Store):
    """One process's client of a bucket."""

    def __init__(self, bucket: Bucket, process: Process, link: Link) -> None:
        super().__init__("memory", Patience(), process)
        self._bucket, self._process, self._link = bucket, process, link

    def _call(self, operation: Operation, key: str, serve: Callable[[Request], Any], data: bytes | None = None) -> Any:
        return self._link.call(Request(self._process, "store", operation, key, data), serve)

    def _download(self, key: str, file: IO[bytes], limit: int) -> None:
        data = self._call("read", key, lambda _: self._bucket[key][1] if key in self._bucket else None)
        if data is None:
            raise MissingError(key)
        check_size(key, len(data), limit)
        file.write(data)

    def _write(self, request: Request) -> bool:
        self._bucket[request.key] = (self._process.clock.now, request.data)
        return True

    def _upload(self, key: str, file: IO[bytes], size: int) -> None:
        self._call("write", key, self._write, file.read())

    def _create(self, key: str, data: bytes) -> bool:
        return bool(self._call("create", key, lambda request: key not in self._bucket and self._write(request), data))

    def _exists(self, key: str) -> bool:
        return bool(self._call("exists", key, lambda _: key in self._bucket))

    def _stamp(self, key: str) -> Stamp:
        written_at = self._call("stamp", key, lambda _: self._bucket[key][0] if key in self._bucket else None)
        if written_at is None:
            raise MissingError(key)
        return Stamp(written_at)

    def _entries(self, prefix: str) -> list[Entry]:
        def serve(_: Request) -> list[Entry]:
            return [Entry(key, len(data), at) for key, (at, data) in self._bucket.items() if key.startswith(prefix)]

        return list(self._call("list", prefix, serve))

    def _delete(self, keys: Sequence[str]) -> None:
        def serve(_: Request) -> None:
            for key in keys:
                self._bucket.pop(key, None)

        self._call("delete", keys[0], serve)

    def _sweep(self, before: float) -> None:
        """Nothing is ever half written here."""
