"""One fragment in the synchronizer that owns it: its outer state, and the writes that move it on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from farflung.ledger import versions
from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.ledger.snapshots import Spooled
from farflung.ledger.soundness import snapshot_commits
from farflung.numerics.cores import ONE_CORE, Cores
from farflung.numerics.merge import Source, buffer_growth, measure, weights_norm
from farflung.numerics.outer import OuterState
from farflung.numerics.spool import Spool
from farflung.numerics.values import FragmentShape
from farflung.protocol.coordinator.events import ContributionChecked, Fetch, Merge, RollBack
from farflung.schema import keys
from farflung.schema.control import ControlState
from farflung.schema.errors import AccessError, CorruptError, NewerFormatError, UnavailableError
from farflung.schema.frames import DecodedFrames
from farflung.schema.records import Commit, Merged, PayloadRef
from farflung.schema.settings import Settings
from farflung.transport.store.interface import MissingError
from farflung_services.synchronizer.memory import Memory

MIN_HELD_BYTES = 16 << 20


@dataclass(frozen=True)
class _Held:
    key: str
    norms: Tensor
    read: Callable[[], bytes | DecodedFrames]
    in_memory: int = 0
    """The bytes of it that count against the shard's budget."""


class OwnedFragment:
    """`check` may run at any time. Of the others, one runs at a time, and one that fails spoils the shard."""

    _state: OuterState
    """Not loaded while a rollback is due, which replaces it."""

    def __init__(
        self, ledger: Ledger, index: int, control: ControlState, cores: Cores = ONE_CORE, memory: Memory | None = None
    ) -> None:
        self._ledger, self.index, self._cores, self._memory = ledger, index, cores, memory or Memory()
        self._shape = shape = FragmentShape(ledger.require_genesis().layout, index)
        self._held: dict[str, _Held] = {}
        self._spool = Spool()
        self._budget = max(MIN_HELD_BYTES, 4 * shape.numel)
        self.uploading = self.owes_snapshot = False
        self._loaded_at = 0
        self._spooled_at = -1
        if control.rollback and (readable := ledger.readable_head(index)).generation < control.generation:
            # A rollback is the way out of a broken version, so it needs nothing of that but its number.
            version = _last_damaged(ledger, readable)
            self.head = readable
            if version > readable.version:
                self.head = readable.model_copy(update={"version": version, "nonce": ""})
            return
        read = partial(versions.outer_at, ledger, shape=shape, cores=cores)
        self.head, self._state = versions.newest(ledger, index, read)
        self._memory.admit(self._state)
        self._loaded_at = self.head.version
        self._arrive(self.head)
        self._exact = self._state.outer_hash() == self.head.outer_hash or not self.head.version
        """Whether the outer state is the recorded one. It is not if contributions since the snapshot are lost."""

    def _arrive(self, head: Commit) -> None:
        self.head, self._held, self._spool = head, {}, Spool()
        self._weights_norm = weights_norm(self._state.values.parameters)

    def catch_up(self, control: ControlState) -> bool:
        """Repeat the rounds that others have committed since. False if it has to be loaded afresh, or had better be."""
        if not self.loaded or self.head.generation < control.generation:
            return False
        ledger = self._ledger
        try:
            newest = ledger.newest_version(self.index) if self.overtaken() else self.head.version
            if newest - self.head.version > control.settings.snapshot_every:
                return False
            for version in range(self.head.version + 1, newest + 1):
                commit = ledger.require_commit(self.index, version)
                if commit.rollback is not None or not (self._exact or self._nothing_better(version)):
                    return False
                versions.replay(ledger, self._state, commit)
                self._arrive(commit)
                self._exact = self._state.outer_hash() == commit.outer_hash
        except UNREADABLE:
            return False
        return True

    def _nothing_better(self, version: int) -> bool:
        return not any(snapshot_commits(self._ledger, self.index, version, above=self._loaded_at))

    def take_over(self, settings: Settings) -> None:
        """Find out whether its last owner left a snapshot to be written."""
        self.taken_at, version = self.head, self.head.version
        if self.loaded and version:
            recent = snapshot_commits(self._ledger, self.index, version, above=version - settings.snapshot_every)
            self.owes_snapshot = not self._exact or not any(recent)

    @property
    def loaded(self) -> bool:
        return hasattr(self, "_state")

    def unload(self) -> None:
        if self.loaded:
            del self._state

    def overtaken(self) -> bool:
        """Whether another synchronizer has committed the next version."""
        return self._ledger.store.exists(keys.commit(self.index, self.head.version + 1))

    def check(self, fetch: Fetch) -> ContributionChecked:
        outcome, frames = partial(ContributionChecked, self.index, fetch.ref.key), DecodedFrames()
        if not self.loaded:
            return outcome()
        buffers = self._state.values.buffers
        try:
            payload = self._ledger.get(fetch.ref, self._shape.size_limit)
            norms = measure(payload, self._shape, buffers, frames, self._cores)
        except MissingError:
            return outcome(fault="missing from the store")
        except (CorruptError, NewerFormatError) as error:
            return outcome(fault=f"malformed: {error.__cause__ or error}")
        except (AccessError, UnavailableError) as error:
            self._ledger.fence.check()  # raises if the whole store is away, which says nothing of this object
            return outcome(unreadable=str(error))
        if norms is None:
            return outcome(fault="not finite")
        if fetch.base == self.head.version:
            self._held[fetch.learner] = self._hold(fetch.ref, norms, frames)
        return outcome(
            norm=float(torch.linalg.vector_norm(norms)),
            weights_norm=self._weights_norm,
            buffer_growth=buffer_growth(frames, self._shape, buffers),
        )

    def _hold(self, ref: PayloadRef, norms: Tensor, frames: DecodedFrames) -> _Held:
        """In memory up to the budget, and then on disk. If that is full, the merge fetches it again."""
        if sum(held.in_memory for held in list(self._held.values())) < self._budget:
            return _Held(ref.key, norms, lambda: frames, frames.size)
        try:
            return _Held(ref.key, norms, self._spool.keep(frames))
        except OSError:
            return _Held(ref.key, norms, partial(self._ledger.get, ref, self._shape.size_limit))

    def _source(self, entry: Merged) -> tuple[Source, Tensor]:
        held = self._held.get(entry.learner)
        if held is None or held.key != entry.ref.key:  # the learner sent another while the round closed
            read = partial(self._ledger.get, entry.ref, self._shape.size_limit)
            norms = measure(read(), self._shape, self._state.values.buffers, None, self._cores)
            assert norms is not None, "the same bytes were finite before"
            held = _Held(entry.ref.key, norms, read)
        return Source(entry.ref.size, held.read, entry.share, entry.buffers_dropped), held.norms

    def merge(self, merge: Merge) -> Commit | None:
        """The next version; None if a rival committed it first."""
        sources, norms = zip(*map(self._source, merge.merged), strict=True)
        update, outer_step = self._state.step(
            merge.control.settings, merge.merged, sources, torch.stack(norms), merge.base, merge.circumstances
        )
        commit = self._next(merge)
        outcome = {
            "update": self._ledger.put(keys.update(self.index, commit.version, commit.nonce), update),
            "outer_step": outer_step,
            "weights_norm": self._weights_norm,
        }
        decided: tuple[str, ...] = ("merged", "rejected", "unread", "absent", "late", "sizes", "final", "slot")
        decided += ("interval_steps", "round_s", "work")
        return self._commit(commit.model_copy(update=outcome | {name: getattr(merge, name) for name in decided}))

    def roll_back(self, action: RollBack) -> Commit | None:
        target = self._ledger.require_commit(self.index, action.checkpoint.versions[self.index])
        self._state = versions.outer_at(self._ledger, target, self._shape, self._cores)
        self._memory.admit(self._state)
        work = target.work.model_copy(
            update={"examples": action.checkpoint.examples, "learners": self.head.work.learners}
        )
        commit = self._next(action).model_copy(
            update={"rollback": action.checkpoint.name, "sizes": target.sizes, "slot": self.head.slot, "work": work}
        )
        Spooled.of(self._state).upload(self._ledger, self.index, commit.version, commit.nonce)
        return self._commit(commit)

    def _next(self, action: Merge | RollBack) -> Commit:
        return Commit(
            run=self.head.run,
            nonce=self._ledger.runtime.nonce(),
            time=self._ledger.runtime.wall(),
            fragment=self.index,
            version=self.head.version + 1,
            parent=self.head.nonce,
            **self._state.fingerprints(),
            reason=action.reason,
            control=action.control.position,
            generation=action.control.generation,
        )

    def _commit(self, commit: Commit) -> Commit | None:
        # We freeze, or lose our lease unawares. A rival commits this version. We wake and write it too.
        # Only this create-only write stands between that and a fork.
        if not self._ledger.write_once(keys.commit(self.index, commit.version), commit):
            return None
        self._arrive(commit)
        self._exact = True
        return commit

    def spool_if_due(self, settings: Settings) -> Spooled | None:
        """Fragments take turns, so that their snapshots do not all upload at once."""
        self.owes_snapshot |= (self.head.version + self.index) % settings.snapshot_every == 0
        if not self.owes_snapshot or self.uploading or self.head.rollback is not None:
            return None
        return self.spool()

    def spool(self) -> Spooled:
        spooled = Spooled.of(self._state)
        self.owes_snapshot, self.uploading, self._spooled_at = False, True, self.head.version
        return spooled

    def want_snapshot(self) -> None:
        self.owes_snapshot |= self._spooled_at != self.head.version and self.head.rollback is None

    def upload(self, spooled: Spooled, commit: Commit) -> None:
        try:
            spooled.upload(self._ledger, self.index, commit.version, commit.nonce)
        except Exception:
            self.owes_snapshot = True
            raise
        finally:
            self.uploading = False


def up_to_date(
    copy: OwnedFragment | None, ledger: Ledger, index: int, control: ControlState, cores: Cores, memory: Memory
) -> OwnedFragment:
    """The fragment at its newest version: from a copy in memory if there is one that will do, or else the store."""
    if copy is not None and copy.catch_up(control):
        return copy
    if copy is not None:
        copy.unload()  # or both would be in memory
    return OwnedFragment(ledger, index, control, cores, memory)


def _last_damaged(ledger: Ledger, readable: Commit) -> int:
    """The end of the run of damaged records after this one. A sound one after them makes our commit lose, rightly."""
    version = readable.version
    while True:
        try:
            ledger.commit(readable.fragment, version + 1)
        except CorruptError:
            version += 1
        else:
            return version
