"""Deleting a run: whether anything still works in it, and an order that an interruption cannot spoil."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress

from farflung.ledger.channel import LEARNERS, SYNCHRONIZERS, Channel
from farflung.ledger.inventory import FOLDERS, own_objects
from farflung.ledger.ledger import Ledger
from farflung.protocol.liveness import is_live
from farflung.schema import keys
from farflung.schema.errors import AccessError
from farflung.transport.store.interface import Entry, Store

QUIET_S = 150.0
"""A synchronizer writes to the journal at least once a minute."""
_LAST_WORDS_S = 5.0
"""A process may still write this long after Redis last heard it."""
_AT_CREATION = ("admin/", keys.REDIS_ADDRESS, keys.GENESIS, keys.INITIAL, keys.PROBES)
_LAST = (keys.GENESIS, keys.admin_record(1))
"""While one of these stands, `init` refuses the store and `delete` can finish its work."""


def heard_at_work(ledger: Ledger, channel: Channel) -> list[str]:
    settings = ledger.control().settings
    learners = [f"learner {beat.learner}" for age_s, beat in channel.learners() if is_live(beat, age_s, settings)]
    leases = [lease for _, lease in channel.leases() if lease.capacity or lease.problem]
    return learners + [f"synchronizer {lease.synchronizer}" for lease in leases]


def unexplained_write_s(ledger: Ledger, channel: Channel | None, objects: Sequence[Entry]) -> float | None:
    """The age of a recent write, unless it can be from a process that Redis has seen end.

    Redis may be the wrong one, or have lost its data, so its silence alone proves nothing.
    """
    written = [entry.modified for entry in objects if not entry.key.startswith(_AT_CREATION)]
    if not written:
        return None
    posts = (
        [post for board in (LEARNERS, SYNCHRONIZERS) for post in channel.bus.board(board).values()] if channel else []
    )
    age_s = max(0.0, _store_time(ledger) - max(written))
    heard_s = min((post[0] for post in posts), default=math.inf)
    return age_s if age_s < min(QUIET_S, heard_s - _LAST_WORDS_S) else None


def _store_time(ledger: Ledger) -> float:
    key = keys.PROBES + ledger.runtime.nonce()
    ledger.store.put(key, b"now")
    try:
        return ledger.store.stamp(key).time
    finally:
        ledger.store.delete([key])


def has_remains(store: Store) -> bool:
    return not store.exists(keys.MANIFEST) and any(map(store.exists, _LAST))


def remove_objects(store: Store) -> list[Entry]:
    """Of a run whose manifest is gone, which has stopped its processes and lets nobody open half a run."""
    doomed = own_objects(store)
    if store.exists(keys.MANIFEST):  # a new run has moved in
        return []
    store.delete([entry.key for entry in doomed if entry.key not in _LAST])
    store.delete([entry.key for entry in doomed if entry.key in _LAST])
    if "://" not in store.url:
        _remove_empty_folders(store.url)
    elif not store.folders():  # or a run further down may have uploads under way
        with suppress(AccessError):
            store.sweep(0)
    return doomed


def _remove_empty_folders(root: str) -> None:
    folders = [path for name in FOLDERS for path, _, _ in os.walk(os.path.join(root, name), topdown=False)]
    for path in folders + [root] * (os.path.realpath(root) != os.getcwd()):
        with suppress(OSError):  # not empty
            os.rmdir(path)
