"""Keeps a process to the run that it opened, when the store is emptied, made again, restored or copied."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress

from farflung.schema import keys
from farflung.schema.errors import ConflictError, FarflungError, NotFoundError
from farflung.schema.records import Manifest
from farflung.schema.wire import MAX_RECORD_BYTES, digest
from farflung.transport.runtime import Runtime
from farflung.transport.store.interface import MissingError, Stamp, Store

_DELETED = (
    "the run in {} has been moved or deleted; if it was moved, start this again with its new place as FARFLUNG_STORE, "
    "and otherwise create another with `farflung init`"
)


class Fence:
    """The manifest is written once, so while its stamp stays the same, so does the run. That takes one request.

    `landmarks` gives the keys of the newest records that this process knows of.
    """

    def __init__(
        self,
        store: Store,
        runtime: Runtime,
        read_manifest: Callable[[], Manifest | None],
        landmarks: Callable[[], Iterable[str]],
    ) -> None:
        self._store, self._runtime, self._read_manifest, self._landmarks = store, runtime, read_manifest, landmarks
        self._checked_at = -math.inf
        manifest = read_manifest()
        if manifest is None:
            raise NotFoundError(f"there is no run in {store.url}; create one with `farflung init`")
        self.manifest = manifest
        self._stamp: Stamp | None = None
        self._written: dict[str, None] = {}
        """Keys that we have written since the last check."""
        self._replaced = False
        self.namespace = ""
        """The run's place on the bus. A copy of the store has another, so the two can share a Redis."""
        self.check()

    def check(self, within_s: float = 0.0) -> None:
        """Raise `ConflictError` unless the store still holds our run. A check this recent need not be repeated."""
        began_at = self._runtime.now()
        if began_at - self._checked_at < within_s:
            return
        written = list(self._written)
        try:
            stamp = self._store.stamp(keys.MANIFEST)
        except MissingError:
            raise self._breach(_DELETED) from None
        if stamp != self._stamp:
            self._recognise(stamp)
        self._checked_at = began_at
        for key in written:
            self._written.pop(key, None)

    def wrote(self, key: str) -> None:
        self._written[key] = None
        if self._replaced:  # another thread found that out during this write
            self._withdraw()

    def _breach(self, what: str) -> ConflictError:
        self._checked_at = -math.inf
        return ConflictError(what.format(self._store.url))

    def _recognise(self, stamp: Stamp) -> None:
        manifest = self._read_manifest()
        if manifest is None:
            raise self._breach(_DELETED)
        if manifest.run != self.manifest.run:
            breach = self._breach("{} now holds a different run; restart this process to join that one")
            self._replaced = True
            self._withdraw()
            raise breach
        if not all(map(self._store.exists, self._landmarks())):
            raise self._breach("{} now holds an older copy of the run; restart this process to join it")
        self._stamp, self.namespace = stamp, _namespace(manifest, stamp)

    def _withdraw(self) -> None:
        """Take back what may have landed in the other run, through this race:

        we check the fence, and freeze
        the run is deleted and made again
        we wake, and our write goes through
        """
        while key := next(iter(list(self._written)), None):
            with suppress(FarflungError):
                # The new run may have written a record of its own under this key since. Payloads' keys are unique.
                if not key.startswith(keys.CHAINS) or self.manifest.run.encode() in self._read(key):
                    self._store.delete([key])
            self._written.pop(key, None)

    def _read(self, key: str) -> bytes:
        return self._store.get(key, MAX_RECORD_BYTES)


def _namespace(manifest: Manifest, stamp: Stamp) -> str:
    return f"{manifest.run}-{digest(f'{stamp.time:.3f} {stamp.tag}'.encode())[:8]}"
