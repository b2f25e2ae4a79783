"""A run's records in a store: its manifest, its commit chains and its admin chain."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from farflung.core import keys
from farflung.core.control import Amendment, Change, Control, amend
from farflung.core.errors import ConflictError, CorruptError, NewerFormatError, NotFoundError, UnavailableError
from farflung.core.records import Claim, Commit, Genesis, Manifest, Stored
from farflung.core.settings import Settings
from farflung.core.wire import MAX_RECORD_BYTES, Frozen, digest, pack, unpack
from farflung.transport.runtime import Runtime
from farflung.transport.store import MissingError, Patience, Store
from farflung.transport.urls import open_store

T = TypeVar("T")
R = TypeVar("R", bound=Frozen)

READS = 3
AMEND_ATTEMPTS = 200


def reread(key: str, read: Callable[[], T]) -> T:
    """Damage in transit passes, so read a few times before calling an object corrupt."""
    for _ in range(READS - 1):
        with suppress(CorruptError, NewerFormatError):  # one flipped bit can raise a format number
            return read()
    try:
        return read()
    except CorruptError as error:
        raise CorruptError(f"the stored object {key} is damaged: {error}") from error


def require_create_only(store: Store, settings: Settings, runtime: Runtime) -> None:
    if not settings.single_synchronizer and not store.honours_create_only(keys.PROBES + runtime.token()):
        raise ConflictError(
            f"{store.url} does not honour create-only writes, so two synchronizers could fork the run; use another "
            "store, or create the run with --set single_synchronizer=true and never start a second one"
        )


class Ledger:
    """Safe to share between threads. It caches only what can never change."""

    def __init__(self, store: Store, runtime: Runtime | None = None) -> None:
        self.store, self.runtime = store, runtime or Runtime()
        manifest = self.read(keys.MANIFEST, Manifest)
        if manifest is None:
            raise NotFoundError(f"there is no run in {store.url}; create one with `farflung init`")
        self.manifest = manifest
        self._genesis: Genesis | None = None
        self._amendment: Amendment | None = None
        self._heads: dict[int, Commit] = {}

    @classmethod
    def open(cls, url: str | os.PathLike[str] | None, patience: Patience | None = None) -> "Ledger":
        return cls(open_store(url, patience))

    @classmethod
    def create(cls, store: Store, settings: Settings, runtime: Runtime | None = None) -> "Ledger":
        """Create a run, or open the one that is there if it was created with the same settings."""
        runtime = runtime or Runtime()
        try:
            ledger = cls(store, runtime)
        except NotFoundError:
            if _holds_records(store) and not store.exists(keys.MANIFEST):
                raise ConflictError(f"{store.url} holds the remains of a different run; choose another store") from None
            require_create_only(store, settings, runtime)
            _create(
                store, settings, keys.MANIFEST, Manifest(run=runtime.token(), time=runtime.wall(), settings=settings)
            )
            ledger = cls(store, runtime)
        theirs = ledger.control().settings
        if settings not in (theirs, ledger.manifest.settings):
            changes = [
                f"{k} is {v} there and {getattr(settings, k)} here" for k, v in theirs if getattr(settings, k) != v
            ]
            raise ConflictError(
                f"{store.url} already holds a different run ({'; '.join(changes)}); "
                "choose another store, or change that run with `farflung set`"
            )
        return ledger

    def read(self, key: str, kind: type[R]) -> R | None:
        try:
            record = reread(key, lambda: unpack(self.store.get(key, MAX_RECORD_BYTES), kind))
        except MissingError:
            return None
        if isinstance(record, Commit | Amendment | Genesis) and record.run != self.manifest.run:
            raise self._replaced()
        return record

    def _replaced(self) -> ConflictError:
        return ConflictError(f"{self.store.url} now holds a different run; restart this process to join that one")

    def _confirm_run(self) -> None:
        """Records are never deleted, so one from a process that outlived its run would break the next run for good."""
        manifest = self.read(keys.MANIFEST, Manifest)
        if manifest is None:
            raise ConflictError(f"the run in {self.store.url} was deleted; create another with `farflung init`")
        if manifest.run != self.manifest.run:
            raise self._replaced()

    def write_once(self, key: str, record: Genesis | Commit | Amendment | Claim) -> bool:
        """Whether this record is the one that now stands under `key`."""
        self._confirm_run()
        if _create(self.store, self.manifest.settings, key, record):
            return True
        standing = self.read(key, type(record))  # the store's own comparison may have read a damaged copy
        return standing is not None and standing.token == record.token

    def put(self, key: str, payload: bytes) -> Stored:
        self.store.put(key, payload)
        return Stored(key=key, hash=digest(payload), size=len(payload))

    def get(self, stored: Stored, limit: int) -> bytes:
        def read() -> bytes:
            payload = self.store.get(stored.key, min(limit, stored.size))
            if digest(payload) != stored.hash:
                raise CorruptError("its hash is wrong")
            return payload

        return reread(stored.key, read)

    def genesis(self) -> Genesis | None:
        self._genesis = self._genesis or self.read(keys.GENESIS, Genesis)
        return self._genesis

    def require_genesis(self) -> Genesis:
        if genesis := self.genesis():
            return genesis
        raise NotFoundError(f"the run in {self.store.url} has no weights yet; the first learner to join supplies them")

    def commit(self, fragment: int, version: int) -> Commit | None:
        if version == 0:
            return self.require_genesis().commit(fragment)
        commit = self.read(keys.commit(fragment, version), Commit)
        if commit and (commit.fragment, commit.version) != (fragment, version):
            raise CorruptError(f"the stored object {keys.commit(fragment, version)} is the record of another version")
        return commit

    def require_commit(self, fragment: int, version: int) -> Commit:
        if commit := self.commit(fragment, version):
            return commit
        raise CorruptError(f"the record {keys.commit(fragment, version)} is gone; commit records must never be deleted")

    def head(self, fragment: int, at_least: int = 0) -> Commit:
        """The newest commit. `at_least` is a hint, and is checked."""
        known = self._heads.get(fragment) or self.require_commit(fragment, 0)
        start = known.version
        if at_least > start and self.store.exists(keys.commit(fragment, at_least)):
            start = at_least
        version = self._last(lambda number: keys.commit(fragment, number), start)
        if version > known.version:
            known = self._heads[fragment] = self.require_commit(fragment, version)
        return known

    def heads(self) -> list[Commit]:
        genesis = self.genesis()
        return [self.head(index) for index in range(len(genesis.layout.fragments))] if genesis else []

    def _last(self, key: Callable[[int], str], known: int) -> int:
        """The end of a chain, in a logarithmic number of requests. Chains have no gaps and never shrink."""
        stride = 1
        while self.store.exists(key(known + stride)):
            known, stride = known + stride, stride * 2
        while stride > 1:
            stride //= 2
            if self.store.exists(key(known + stride)):
                known += stride
        return known

    def amendment(self, position: int) -> Amendment:
        if amendment := self.read(keys.amendment(position), Amendment):
            return amendment
        raise CorruptError(f"the record {keys.amendment(position)} is gone; admin records must never be deleted")

    def _newest_amendment(self) -> Amendment | None:
        newest = self._amendment
        known = newest.control.position if newest else 0
        position = self._last(keys.amendment, known)
        if position > known:
            newest = self._amendment = self.amendment(position)
        return newest

    def control(self) -> Control:
        """The admin chain's newest state."""
        newest = self._newest_amendment()
        return newest.control if newest else Control(settings=self.manifest.settings)

    def amend(self, change: Change, author: str) -> Control:
        """Append a change durably, on top of whatever others append meanwhile. One that changes nothing is not."""
        for attempt in range(AMEND_ATTEMPTS):
            newest = self._newest_amendment()
            before = newest.control if newest else Control(settings=self.manifest.settings)
            after = amend(before, change)
            if after is before:
                return before
            record = Amendment(
                run=self.manifest.run,
                token=self.runtime.token(),
                time=self.runtime.wall(),
                author=author,
                change=change,
                control=after,
                previous_audited=newest.previous_audited if newest and newest.change.routine else before.position,
            )
            if self.write_once(keys.amendment(after.position), record):
                return after
            self.runtime.sleep(min(attempt, 10) * int(record.token[:2], 16) / 25_000)
        raise UnavailableError("too many admin actions are competing; try again")

    def audit(self) -> Iterator[Amendment]:
        """The admin chain without its bookkeeping, newest first."""
        record = self._newest_amendment()
        while record:
            if not record.change.routine:
                yield record
            record = self.amendment(record.previous_audited) if record.previous_audited else None

    def claim(self, learner: str) -> int:
        """Take a learner's name, and return this process's incarnation."""
        record = Claim(token=self.runtime.token(), time=self.runtime.wall())
        for _ in range(AMEND_ATTEMPTS):
            incarnation = self._last(lambda number: keys.claim(learner, number), 0) + 1
            if self.write_once(keys.claim(learner, incarnation), record):
                return incarnation
        raise ConflictError(f"too many processes are claiming the name {learner!r}; give each learner its own")


def _holds_records(store: Store) -> bool:
    return store.exists(keys.GENESIS) or store.exists(keys.amendment(1))


def _create(store: Store, settings: Settings, key: str, record: Frozen) -> bool:
    if not settings.single_synchronizer:
        return store.create(key, pack(record))
    if store.exists(key):
        return False
    store.put(key, pack(record))
    return True
