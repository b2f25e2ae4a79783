"""Deleting what no reader can need any more. Records are never deleted."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.ledger.soundness import check_snapshot, snapshot_commits
from farflung.protocol.staleness import MAX_AGE
from farflung.schema import keys
from farflung.schema.control import AdminAction, ControlState
from farflung.schema.records import Commit
from farflung.transport.store.interface import Entry

log = logging.getLogger(__name__)

ABANDONED_UPLOAD_S = 24 * 3600
ABSENT_VERSIONS = 8
"""A learner that has saved nothing while a fragment took this many versions may be absent."""


@dataclass
class Cleaner:
    ledger: Ledger
    author: str
    objects: int = 0
    bytes: int = 0

    def _delete(self, entries: list[Entry]) -> None:
        self.ledger.delete([entry.key for entry in entries])
        self.objects += len(entries)
        self.bytes += sum(entry.size for entry in entries)

    def fragments(self, fragments: Collection[int]) -> ControlState:
        """Raise each floor to a verified snapshot, and only then delete what lies below it and is not pinned."""
        ledger, genesis, control = self.ledger, self.ledger.require_genesis(), self.ledger.control()
        floors = {index: floor for index in fragments if (floor := self._next_floor(control, index))}
        if floors:
            pinned = {
                index: found for index in floors if (found := self._pinned_snapshots(control, index, floors[index]))
            }
            control = ledger.record_action(AdminAction(action="floor", floors=floors, snapshots=pinned), self.author)
        for index in fragments:
            floor = control.floors.get(index, 0)
            ranges = control.kept_ranges(index)
            for kind in keys.PAYLOAD_KINDS if floor else ():
                # A snapshot replaces the round that led to it. Late work lies under the first round that it missed.
                first = {"snapshots": 0, "updates": 1, "contributions": 1 - MAX_AGE}[kind]
                kept = [(start, stop) for start, stop in ranges if start < stop or kind == "snapshots"]
                self._delete(
                    [
                        entry
                        for entry in ledger.entries(keys.payloads(kind, index))
                        if (version := keys.version_of(entry.key)) is not None
                        and not any(start + first <= version <= stop for start, stop in kept)
                    ]
                )
            if all(start > 0 for start, _ in ranges):
                parts = ("values", "outer") if genesis.outer_hashes else ("values",)
                ledger.delete([keys.snapshot(index, 0, genesis.nonce, part) for part in parts])
        return control

    def _is_sound(self, commit: Commit) -> bool:
        try:
            check_snapshot(self.ledger, commit)
        except UNREADABLE as error:
            log.warning("not cleaning up to version %d of fragment %d: %s", commit.version, commit.fragment, error)
            return False
        return True

    def _next_floor(self, control: ControlState, index: int) -> int | None:
        highest = self.ledger.newest_version(index) - control.settings.keep_versions
        candidates = snapshot_commits(self.ledger, index, highest, above=control.floors.get(index, 0))
        return next((commit.version for commit in candidates if self._is_sound(commit)), None)

    def _pinned_snapshots(self, control: ControlState, index: int, floor: int) -> tuple[int, ...]:
        """Checkpoints that the new floor passes, and that need the rounds before them no longer."""
        pins = [pin for pin in control.checkpoints.values() if pin.snapshots[index] < pin.versions[index]]
        passed = {pin.versions[index] for pin in pins if pin.snapshots[index] < floor}
        stored = snapshot_commits(self.ledger, index, max(passed), above=min(passed) - 1) if passed else ()
        own = (commit for commit in stored if commit.version in passed)
        return tuple(commit.version for commit in own if commit.version == floor or self._is_sound(commit))

    def strays(self, live: Collection[str] = ()) -> None:
        """Initial weights that lost the race, broken uploads, and old saves. `live` can spare saves, and dooms none."""
        ledger, ours = self.ledger, keys.initial(self.ledger.require_genesis().nonce, "")
        self._delete([entry for entry in ledger.entries(keys.INITIAL) if not entry.key.startswith(ours)])
        self._delete(self._old_saves(live))
        ledger.store.sweep(ABANDONED_UPLOAD_S)

    def _old_saves(self, live: Collection[str]) -> list[Entry]:
        ledger, control = self.ledger, self.ledger.control()
        saves: dict[str, list[Entry]] = defaultdict(list)
        for entry in ledger.entries(keys.SAVES):
            saves[keys.learner_of_save(entry.key)].append(entry)
        if len(saves) <= control.settings.keep_saves:
            return []
        heads = ledger.heads(readable=True)
        spared, cutoff = set(live), math.inf
        if not control.finished(len(heads)):
            spared |= {*control.paused, *control.quarantined, *(name for head in heads for name in head.learners)}
            cutoff = self._absent_before(heads[0], control)
        saved_at = {name: max(entry.modified for entry in entries) for name, entries in saves.items()}
        absent = [name for name in saves if name not in spared and saved_at[name] < cutoff]
        absent.sort(key=lambda name: -saved_at[name])
        return [entry for name in absent[control.settings.keep_saves :] for entry in saves[name]]

    def _absent_before(self, head: Commit, control: ControlState) -> float:
        """By the store's clock. A learner saves about once a version, even one that is cut off from Redis."""
        if head.version <= ABSENT_VERSIONS:
            return -math.inf
        earlier, newest = (
            self.ledger.store.stamp(keys.commit(head.fragment, head.version - back)).time
            for back in (ABSENT_VERSIONS, 0)
        )
        return min(earlier, newest - control.settings.learner_timeout_s)
