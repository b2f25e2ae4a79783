"""One fragment in the synchronizer that owns it: its outer state, and the writes that move it on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from farflung.core import keys
from farflung.core.errors import CorruptError, NewerFormatError
from farflung.core.events import Checked, Fetch, Merge, RollBack
from farflung.core.records import Commit, Merged, Stored
from farflung.core.settings import Settings
from farflung.ledger import versions
from farflung.ledger.ledger import Ledger
from farflung.ledger.pins import snapshot_commits
from farflung.ledger.snapshots import Spooled
from farflung.numerics.merge import Source, measure
from farflung.numerics.tapes import Spool, Tape
from farflung.numerics.values import Shape
from farflung.transport.store import MissingError

MIN_HELD_BYTES = 16 << 20


@dataclass(frozen=True)
class _Held:
    key: str
    norms: Tensor
    read: Callable[[], bytes | Tape]
    in_memory: int = 0
    """The bytes of it that count against the shard's budget."""


class Shard:
    """`check` may run at any time. Of the others, one runs at a time, and one that fails spoils the shard."""

    def __init__(self, ledger: Ledger, index: int, settings: Settings) -> None:
        self._ledger, self.index = ledger, index
        self._shape = shape = Shape(ledger.require_genesis().layout, index)
        self.head, self._state = versions.newest(ledger, index, lambda head: versions.outer_at(ledger, head, shape))
        self._held: dict[str, _Held] = {}
        self._spool = Spool()
        self._budget = max(MIN_HELD_BYTES, 4 * shape.numel)
        version = self.head.version
        self.uploading = False
        self.owes_snapshot = version > 0 and (
            self._state.outer_hash() != self.head.outer_hash
            or not snapshot_commits(ledger, index, version, above=version - settings.snapshot_every)
        )

    def overtaken(self) -> bool:
        """Whether another synchronizer has committed the next version."""
        return self._ledger.store.exists(keys.commit(self.index, self.head.version + 1))

    def check(self, fetch: Fetch) -> Checked:
        outcome, tape = partial(Checked, self.index, fetch.stored.key), Tape()
        try:
            payload = self._ledger.get(fetch.stored, self._shape.size_limit)
            norms = measure(payload, self._shape, self._state.values.buffers, tape)
        except MissingError:
            return outcome(fault="missing from the store")
        except (CorruptError, NewerFormatError) as error:
            return outcome(fault=f"malformed: {error.__cause__ or error}")
        if norms is None:
            return outcome(fault="not finite")
        if fetch.base == self.head.version:
            self._held[fetch.learner] = self._hold(fetch.stored, norms, tape)
        return outcome(norm=float(torch.linalg.vector_norm(norms)))

    def _hold(self, stored: Stored, norms: Tensor, tape: Tape) -> _Held:
        """In memory up to the budget, and then on disk. If that is full, the merge fetches it again."""
        if sum(held.in_memory for held in list(self._held.values())) < self._budget:
            return _Held(stored.key, norms, lambda: tape, tape.size)
        try:
            return _Held(stored.key, norms, self._spool.keep(tape))
        except OSError:
            return _Held(stored.key, norms, partial(self._ledger.get, stored, self._shape.size_limit))

    def _source(self, entry: Merged) -> tuple[Source, Tensor]:
        held = self._held.get(entry.learner)
        if held is None or held.key != entry.stored.key:  # the learner sent another while the round closed
            read = partial(self._ledger.get, entry.stored, self._shape.size_limit)
            norms = measure(read(), self._shape, self._state.values.buffers)
            assert norms is not None, "the same bytes were finite before"
            held = _Held(entry.stored.key, norms, read)
        return Source(entry.stored.size, held.read, entry.share), held.norms

    def merge(self, merge: Merge) -> Commit | None:
        """The next version; None if a rival committed it first."""
        sources, norms = zip(*map(self._source, merge.merged), strict=True)
        update, recipe = self._state.step(merge.control.settings, merge.merged, sources, torch.stack(norms), merge.base)
        commit = self._next(merge)
        outcome = {
            "update": self._ledger.put(keys.update(self.index, commit.version, commit.token), update),
            "recipe": recipe,
        }
        decided = ("merged", "rejected", "absent", "late", "sizes", "final", "slot", "interval_steps", "round_s")
        return self._commit(commit.model_copy(update=outcome | {name: getattr(merge, name) for name in decided}))

    def roll_back(self, action: RollBack) -> Commit | None:
        target = self._ledger.require_commit(self.index, action.checkpoint.versions[self.index])
        self._state = versions.outer_at(self._ledger, target, self._shape)
        commit = self._next(action).model_copy(
            update={"rollback": action.checkpoint.name, "sizes": target.sizes, "slot": self.head.slot}
        )
        Spooled.of(self._state).upload(self._ledger, self.index, commit.version, commit.token)
        return self._commit(commit)

    def _next(self, action: Merge | RollBack) -> Commit:
        return Commit(
            run=self.head.run,
            token=self._ledger.runtime.token(),
            time=self._ledger.runtime.wall(),
            fragment=self.index,
            version=self.head.version + 1,
            parent=self.head.token,
            hash=self._state.values.hash(),
            outer_hash=self._state.outer_hash(),
            reason=action.reason,
            control=action.control.position,
            epoch=action.control.epoch,
            tally=action.tally,
        )

    def _commit(self, commit: Commit) -> Commit | None:
        # We freeze, or lose our lease unawares. A rival commits this version. We wake and write it too.
        # Only this create-only write stands between that and a fork.
        if not self._ledger.write_once(keys.commit(self.index, commit.version), commit):
            return None
        self.head, self._held, self._spool = commit, {}, Spool()
        return commit

    def spool_if_due(self, settings: Settings) -> Spooled | None:
        """Fragments take turns, so that their snapshots do not all upload at once."""
        self.owes_snapshot |= (self.head.version + self.index) % settings.snapshot_every == 0
        if not self.owes_snapshot or self.uploading or self.head.rollback is not None:
            return None
        spooled = Spooled.of(self._state)
        self.owes_snapshot, self.uploading = False, True
        return spooled

    def upload(self, spooled: Spooled, commit: Commit) -> None:
        try:
            spooled.upload(self._ledger, self.index, commit.version, commit.token)
        except Exception:
            self.owes_snapshot = True
            raise
        finally:
            self.uploading = False
