"""A run's records in a store: its manifest, its commit chains and its admin chain."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, TypeVar

from farflung.ledger.consensus import create_by_consensus
from farflung.ledger.fence import Fence
from farflung.ledger.migration import Migration
from farflung.schema import keys
from farflung.schema.choices import outer_dtype
from farflung.schema.control import AdminAction, AdminRecord, ControlState, apply_action
from farflung.schema.data import LeaseRecord
from farflung.schema.errors import (
    AccessError,
    ConflictError,
    CorruptError,
    NewerFormatError,
    NotFoundError,
    UnavailableError,
)
from farflung.schema.journal import Announced, Page
from farflung.schema.records import Claim, Commit, Genesis, Manifest, PayloadRef
from farflung.schema.settings import Settings
from farflung.schema.wire import FORMAT, MAX_RECORD_BYTES, Frozen, digest, pack, unpack
from farflung.transport.runtime import Runtime
from farflung.transport.store.interface import Entry, MissingError, Patience, Store
from farflung.transport.urls import open_store

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R", bound=Frozen)

READS = 3
APPEND_ATTEMPTS = 200
FENCE_S = 2.0
"""The writes of a round may rest on a check of the fence that is this old. Polls keep it younger."""
UNREADABLE = (AccessError, CorruptError, MissingError)
"""What a store that answers may say of one object, again and again."""
_LOOK_BACK = 8
_REMEMBERED_FAILURES = 1000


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
    if not settings.single_synchronizer and not store.honours_create_only(keys.PROBES + runtime.nonce()):
        raise ConflictError(
            f"{store.url} does not honour create-only writes, so two synchronizers could fork the run; use another "
            "store, or create the run with --set single_synchronizer=true and never start a second one"
        )


class Ledger:
    """Safe to share between threads. It caches only what can never change.

    Write, list and delete through it, and not through `store`, so that nothing crosses into another run.
    """

    def __init__(self, store: Store, runtime: Runtime | None = None) -> None:
        self.store, self.runtime = store, runtime or Runtime()
        self._genesis: Genesis | None = None
        self._admin_record: AdminRecord | None = None
        self._heads: dict[int, Commit] = {}
        self._failures: Counter[str] = Counter()
        self.spares_read: dict[str, str] = {}
        """What is wrong with each record whose spare has had to stand in."""
        self.migration = Migration(self)
        self.fence = Fence(store, self.runtime, lambda: self.read(keys.MANIFEST, Manifest), self._landmarks)
        self.manifest = self.fence.manifest

    def _landmarks(self) -> list[str]:
        commits = [keys.commit(head.fragment, head.version) for head in list(self._heads.values())]
        return commits + ([keys.admin_record(self._admin_record.control.position)] if self._admin_record else [])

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
            clear_remains(store)
            require_create_only(store, settings, runtime)
            manifest = new_manifest(settings, runtime)
            create_record(store, settings, keys.MANIFEST, manifest)
            ledger = cls(store, runtime)
            if ledger.manifest.run == manifest.run:
                ledger.keep_spare(keys.MANIFEST, manifest)
        # Settings that neither side has chosen may differ, since defaults change between releases.
        theirs, chosen = ledger.control().settings, {*ledger.manifest.chosen, *settings.model_fields_set}
        different = [key for key in theirs.differences(settings) if key in chosen]
        if different and chosen.intersection(ledger.manifest.settings.differences(settings)):
            changes = [f"{k} is {getattr(theirs, k)} there and {getattr(settings, k)} here" for k in different]
            raise ConflictError(
                f"{store.url} already holds a different run ({'; '.join(changes)}); "
                "choose another store, or change that run with `farflung set`"
            )
        return ledger

    def read(self, key: str, kind: type[R]) -> R | None:
        try:
            record = self._read(key, kind)
        except MissingError:
            return None
        except (AccessError, CorruptError) as error:
            record = self._read_spare(key, kind, error)
        if isinstance(record, Commit | AdminRecord | Genesis | LeaseRecord) and record.run != self.manifest.run:
            self.fence.check()
            raise CorruptError(f"the stored object {key} is left over from a deleted run; delete it")
        return record

    def _read(self, key: str, kind: type[R]) -> R:
        return reread(key, lambda: unpack(self.store.get(key, MAX_RECORD_BYTES), kind, upgrade=self.migration.upgrade))

    def _read_spare(self, key: str, kind: type[R], error: Exception) -> R:
        try:
            record = self._read(keys.spare(key), kind)
        except UNREADABLE:
            raise error from error.__cause__
        if key not in self.spares_read:
            self.spares_read[key] = f"{error}; its copy {keys.spare(key)} stands in for it"
            log.warning("%s", self.spares_read[key])
        return record

    def keep_spare(self, key: str, record: Frozen) -> None:
        """Only for the record that stands under `key`. It stands without its spare too, so a failure is no error."""
        try:
            create_record(self.store, self.manifest.settings, keys.spare(key), record)
        except (AccessError, UnavailableError) as error:
            log.warning("the record %s may have no spare: %s", key, error)
        finally:
            self.fence.wrote(keys.spare(key))

    def gone(self, key: str, chain: str) -> CorruptError:
        """The error for a record that must be there. Raises `ConflictError` if it went with the whole run."""
        self.fence.check()
        return CorruptError(f"the record {key} is gone; {chain} records must never be deleted")

    def write_once(
        self, key: str, record: Genesis | Commit | AdminRecord | Claim | Page | LeaseRecord | Announced
    ) -> bool:
        """Whether this record is the one that now stands under `key`."""
        self.fence.check(FENCE_S if isinstance(record, Commit | LeaseRecord) else 0.0)  # learners wait for those
        try:
            # Only commits and pages have a single writer in a run with a single synchronizer.
            if self.manifest.settings.single_synchronizer and not isinstance(record, Commit | Page):
                created = create_by_consensus(self.store, key, pack(record), self.runtime)
            else:
                created = create_record(self.store, self.manifest.settings, key, record)
        finally:
            self.fence.wrote(key)
        # The store's own comparison may have read a damaged copy.
        standing = record if created else self.read(key, type(record))
        if standing is None or standing.nonce != record.nonce:
            return False
        if isinstance(record, Genesis | AdminRecord):  # nothing else could rebuild these
            self.keep_spare(key, record)
        return True

    def put(self, key: str, payload: bytes) -> PayloadRef:
        self.upload(key, payload)
        return PayloadRef(key=key, hash=digest(payload), size=len(payload))

    def upload(self, key: str, data: bytes | IO[bytes]) -> None:
        """`key` must be one that no other run could use."""
        self.fence.check(FENCE_S)
        try:
            self.store.put(key, data)
        finally:
            self.fence.wrote(key)

    def entries(self, prefix: str) -> list[Entry]:
        """The fence is checked afterwards, so what is returned was there while the store held this run."""
        found = self.store.entries(prefix)
        self.fence.check()
        return found

    def saves(self, prefix: str) -> list[Entry]:
        """Without any that a deleted run has left behind."""
        ours = self.migration.saves_of()
        return [entry for entry in self.entries(prefix) if keys.run_of_save(entry.key) in ours]

    def delete(self, doomed: Sequence[str]) -> None:
        if doomed:
            self.fence.check(FENCE_S)
            self.store.delete(doomed)

    def probe(self, key: str) -> None:
        """Raise unless we may write beside this key. With the condition, which a bucket may demand of records."""
        self.fence.check(FENCE_S)
        create_record(self.store, self.manifest.settings, key, Claim(nonce="0" * 8, time=0))

    def mend(self, commit: Commit) -> None:
        """Write a version's record again, as it was, if the stored one has been damaged."""
        try:
            self.commit(commit.fragment, commit.version)
        except CorruptError:
            self.fence.check()
            key = keys.commit(commit.fragment, commit.version)
            try:
                self.store.put(key, pack(commit))
            except AccessError:  # a bucket's policy may forbid replacing a record
                self.keep_spare(key, commit)

    def get(self, ref: PayloadRef, limit: int) -> bytes:
        def read() -> bytes:
            payload = self.store.get(ref.key, min(limit, ref.size))
            if digest(payload) != ref.hash:
                raise CorruptError("its hash is wrong")
            return payload

        return self.read_payload(ref.key, read)

    def read_payload(self, key: str, read: Callable[[], T]) -> T:
        """An object that keeps failing while the store answers is as good as forbidden, and readers go around it."""
        try:
            result = reread(key, read)
        except UnavailableError as error:
            self.fence.check()  # raises if the whole store is away, which says nothing of this object
            if len(self._failures) > _REMEMBERED_FAILURES:
                self._failures.clear()
            self._failures[key] += 1
            if self._failures[key] >= READS:
                raise AccessError(f"the store answers, but keeps failing on {key}: {error}") from error
            raise
        self._failures.pop(key, None)
        return result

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
        raise self.gone(keys.commit(fragment, version), "commit")

    def head(self, fragment: int, at_least: int = 0) -> Commit:
        """The newest commit. `at_least` is a hint, and is checked."""
        known = self._heads.get(fragment) or self.require_commit(fragment, 0)
        version = self.newest_version(fragment, at_least)
        if version > known.version:
            known = self._heads[fragment] = self.require_commit(fragment, version)
        return known

    def newest_version(self, fragment: int, at_least: int = 0) -> int:
        start = self._heads[fragment].version if fragment in self._heads else 0
        if at_least > start and self.store.exists(keys.commit(fragment, at_least)):
            start = at_least
        return self.chain_end(lambda number: keys.commit(fragment, number), start)

    def readable_head(self, fragment: int, at_least: int = 0) -> Commit:
        """The newest commit whose record can be read, for those who must work on a damaged run."""
        try:
            return self.head(fragment, at_least)
        except CorruptError:
            for version in range(self.newest_version(fragment))[: -_LOOK_BACK - 1 : -1]:
                with suppress(CorruptError):
                    return self.require_commit(fragment, version)
            raise

    def heads(self, readable: bool = False) -> list[Commit]:
        genesis, head = self.genesis(), self.readable_head if readable else self.head
        return [head(index) for index in range(len(genesis.layout.fragments))] if genesis else []

    def chain_end(self, key: Callable[[int], str], known: int) -> int:
        """The end of a chain, in a logarithmic number of requests. Chains have no gaps and never shrink."""
        stride = 1
        while self.store.exists(key(known + stride)):
            known, stride = known + stride, stride * 2
        while stride > 1:
            stride //= 2
            if self.store.exists(key(known + stride)):
                known += stride
        return known

    def admin_record(self, position: int) -> AdminRecord:
        if admin_record := self.read(keys.admin_record(position), AdminRecord):
            return admin_record
        raise self.gone(keys.admin_record(position), "admin")

    def _newest_admin_record(self) -> AdminRecord | None:
        newest = self._admin_record
        known = newest.control.position if newest else 0
        position = self.chain_end(keys.admin_record, known)
        if position > known:
            newest = self._admin_record = self.admin_record(position)
        return newest

    def control(self) -> ControlState:
        """The admin chain's newest state."""
        newest = self._newest_admin_record()
        return newest.control if newest else ControlState(settings=self.manifest.settings)

    def record_action(self, admin_action: AdminAction, author: str) -> ControlState:
        """Append a change durably, on top of whatever others append meanwhile. One that changes nothing is not."""
        for attempt in range(APPEND_ATTEMPTS):
            newest = self._newest_admin_record()
            before = newest.control if newest else ControlState(settings=self.manifest.settings)
            after = apply_action(before, admin_action)
            if after is before:
                return before
            record = AdminRecord(
                run=self.manifest.run,
                nonce=self.runtime.nonce(),
                time=self.runtime.wall(),
                author=author,
                admin_action=admin_action,
                control=after,
                previous_audited=newest.previous_audited if newest and newest.admin_action.routine else before.position,
            )
            if self.write_once(keys.admin_record(after.position), record):
                return after
            self.runtime.sleep(min(attempt, 10) * int(record.nonce[:2], 16) / 25_000)
        raise UnavailableError("too many admin actions are competing; try again")

    def audit(self) -> Iterator[AdminRecord]:
        """The admin chain without its bookkeeping, newest first."""
        record = self._newest_admin_record()
        while record:
            if not record.admin_action.routine:
                yield record
            record = self.admin_record(record.previous_audited) if record.previous_audited else None

    def claim(self, learner: str) -> int:
        """Take a learner's name, and return this process's incarnation."""
        record = Claim(run=self.manifest.run, nonce=self.runtime.nonce(), time=self.runtime.wall())
        for _ in range(APPEND_ATTEMPTS):
            incarnation = self.chain_end(lambda number: keys.claim(learner, number), 0) + 1
            if self.write_once(keys.claim(learner, incarnation), record):
                return incarnation
        raise ConflictError(f"too many processes are claiming the name {learner!r}; give each learner its own")


def new_manifest(settings: Settings, runtime: Runtime) -> Manifest:
    chosen = tuple(key for key in settings.differences(Settings()) if key != "earlier_rounds")
    return Manifest(
        run=runtime.nonce(),
        time=runtime.wall(),
        settings=settings,
        format=FORMAT,
        chosen=chosen,
        outer_dtype=outer_dtype(settings.download_codec),
    )


def clear_remains(store: Store) -> None:
    """Delete the records that live processes wrote while their run was being deleted. They would break the next."""
    refusal = ConflictError(f"{store.url} holds the remains of a different run; choose another store")
    substantial = store.exists(keys.GENESIS) or store.exists(keys.admin_record(1))
    listed = [] if substantial else [entry.key for chain in keys.CHAINS for entry in store.entries(chain)]
    if store.exists(keys.MANIFEST):  # another `init` has just won, so all this may be its run's
        return
    if substantial:
        raise refusal
    try:
        store.delete([key for key in listed if keys.version_of(key) or "@" in key or key.endswith(keys.SPARE)])
    except AccessError:
        raise refusal from None


def create_record(store: Store, settings: Settings, key: str, record: Frozen) -> bool:
    if not settings.single_synchronizer:
        return store.create(key, pack(record))
    if store.exists(key):
        return False
    store.put(key, pack(record))
    return True
