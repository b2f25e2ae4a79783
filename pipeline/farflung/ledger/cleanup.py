"""Deleting what no reader can need any more. Records are never deleted."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from farflung.core import keys
from farflung.core.control import Change, Control
from farflung.core.errors import CorruptError
from farflung.core.records import Genesis
from farflung.ledger import snapshots
from farflung.ledger.ledger import Ledger
from farflung.ledger.pins import snapshot_commits
from farflung.numerics.values import Shape
from farflung.transport.store import Entry, MissingError

log = logging.getLogger(__name__)

ABANDONED_UPLOAD_S = 24 * 3600


@dataclass
class Cleaner:
    ledger: Ledger
    author: str
    objects: int = 0
    bytes: int = 0

    def _delete(self, entries: list[Entry]) -> None:
        self.ledger.store.delete([entry.key for entry in entries])
        self.objects += len(entries)
        self.bytes += sum(entry.size for entry in entries)

    def fragments(self, fragments: Collection[int]) -> Control:
        """Raise each floor to a verified snapshot, and only then delete what lies below it and is not pinned."""
        ledger, genesis, control = self.ledger, self.ledger.require_genesis(), self.ledger.control()
        floors = {index: floor for index in fragments if (floor := self._next_floor(genesis, control, index))}
        if floors:
            control = ledger.amend(Change(action="floor", floors=floors), self.author)
        pins = [*control.checkpoints.values(), *filter(None, [control.rollback])]
        for index in fragments:
            floor = control.floors.get(index, 0)
            ranges = [(pin.snapshots[index], pin.versions[index]) for pin in pins] + [(floor, 1 << 62)]
            for kind in keys.PAYLOAD_KINDS if floor else ():
                first = 0 if kind == "snapshots" else 1  # a snapshot replaces the round that led to it
                self._delete(
                    [
                        entry
                        for entry in ledger.store.entries(keys.payloads(kind, index))
                        if (version := keys.version_of(entry.key)) is not None
                        and not any(start + first <= version <= stop for start, stop in ranges)
                    ]
                )
            if all(start > 0 for start, _ in ranges):
                ledger.store.delete([keys.snapshot(index, 0, genesis.token, "values")])
        return control

    def _next_floor(self, genesis: Genesis, control: Control, index: int) -> int | None:
        highest = self.ledger.head(index).version - control.settings.keep_versions
        for commit in snapshot_commits(self.ledger, index, highest, above=control.floors.get(index, 0)):
            try:
                snapshots.check(self.ledger, commit, Shape(genesis.layout, index))
            except (CorruptError, MissingError) as error:
                log.warning("not cleaning up to version %d of fragment %d: %s", commit.version, index, error)
            else:
                return commit.version
        return None

    def strays(self, live: Collection[str] | None) -> None:
        """Initial weights that lost the race, broken uploads, and, if we know who is live, others' old saves."""
        store, genesis = self.ledger.store, self.ledger.require_genesis()
        self._delete([e for e in store.entries(keys.INITIAL) if not e.key.startswith(keys.initial(genesis.token, ""))])
        if live is not None:
            spared = {keys.saves(name) for name in live}
            saves: dict[str, list[Entry]] = defaultdict(list)
            for entry in store.entries(keys.SAVES):
                if (folder := entry.key.rpartition("/")[0] + "/") not in spared:
                    saves[folder].append(entry)
            newest_first = sorted(saves.values(), key=lambda entries: -max(entry.modified for entry in entries))
            self._delete([e for entries in newest_first[self.ledger.control().settings.keep_saves :] for e in entries])
        store.sweep(ABANDONED_UPLOAD_S)
