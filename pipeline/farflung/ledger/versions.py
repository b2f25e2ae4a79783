"""Reading a version of a fragment back: from a snapshot, through the commits after it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from farflung.ledger import snapshots
from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.ledger.soundness import fetch_update, from_snapshots
from farflung.numerics import deltas
from farflung.numerics.cores import ONE_CORE, Cores
from farflung.numerics.merge import Source
from farflung.numerics.outer import OuterState
from farflung.numerics.values import FragmentShape, FragmentValues
from farflung.schema import keys
from farflung.schema.errors import AccessError, CorruptError, FarflungError
from farflung.schema.records import Commit, Merged
from farflung.transport.store.interface import MissingError

log = logging.getLogger(__name__)
T = TypeVar("T")

_CHASES = 8


def check_values(values: FragmentValues, commit: Commit) -> None:
    if values.hash() != commit.hash:
        raise CorruptError(f"version {commit.version} of fragment {commit.fragment} does not come to its recorded hash")


def source(ledger: Ledger, entry: Merged, shape: FragmentShape) -> Source:
    read = partial(ledger.get, entry.ref, shape.size_limit)
    return Source(entry.ref.size, read, entry.share, entry.buffers_dropped)


def replay(ledger: Ledger, state: OuterState, commit: Commit, strict: bool = False) -> None:
    """Take `state` through a commit. Unless `strict`, its update or its contributions will do without the other."""
    shape, sources = state.shape, [source(ledger, entry, state.shape) for entry in commit.merged]

    def forgive(error: FarflungError) -> None:
        # Clean-up may simply have overtaken us, in which case a newer snapshot has it all.
        kept = () if strict else ledger.control().kept_ranges(commit.fragment)
        if not any(base < commit.version <= last for base, last in kept):
            raise error

    try:
        update = fetch_update(ledger, commit)
    except UNREADABLE as error:
        forgive(error)
        if commit.outer_step is None:
            raise
        log.warning("fragment %d: merging version %d again, since %s", commit.fragment, commit.version, error)
        state.redo(commit.outer_step, sources, ledger.manifest.settings.download_codec)
    else:
        try:
            if commit.outer_step is None:
                raise CorruptError("a commit has no merge coefficients")
            state.replay(commit.outer_step, sources, update)
        except UNREADABLE as error:
            forgive(error)
            if isinstance(error, AccessError) and not _refused_for_its_own_sake(ledger, commit, sources):
                raise
            log.warning("fragment %d: the momentum misses version %d, since %s", commit.fragment, commit.version, error)
            deltas.apply(update, shape, state.values)
    check_values(state.values, commit)


def _refused_for_its_own_sake(ledger: Ledger, commit: Commit, sources: list[Source]) -> bool:
    """False if we are barred from all contributions, or were just now. Another reader or try may then do better."""
    try:
        with suppress(MissingError):
            ledger.store.get(keys.contribution(commit.fragment, commit.version - 1, "probe", "0"), 1)
    except AccessError:
        return False
    try:
        for one in sources:
            one.read()
    except UNREADABLE:
        return True
    return False


def values_at(ledger: Ledger, target: Commit, shape: FragmentShape) -> FragmentValues:
    def advance(values: FragmentValues, commit: Commit) -> None:
        deltas.apply(fetch_update(ledger, commit), shape, values)

    values = from_snapshots(ledger, target, lambda at: snapshots.read_values(ledger, at, shape), advance)
    check_values(values, target)
    return values


def outer_at(ledger: Ledger, target: Commit, shape: FragmentShape, cores: Cores = ONE_CORE) -> OuterState:
    def start(snapshot: Commit) -> OuterState:
        return replace(snapshots.read_outer(ledger, snapshot, shape), cores=cores)

    def advance(state: OuterState, commit: Commit) -> None:
        replay(ledger, state, commit)

    return from_snapshots(ledger, target, start, advance)


def newest(ledger: Ledger, fragment: int, read: Callable[[Commit], T], head: Commit | None = None) -> tuple[Commit, T]:
    """Read the head. If clean-up deletes what we need meanwhile, a newer snapshot exists, so start again."""
    head = head or ledger.head(fragment)
    for _ in range(_CHASES):
        floor = ledger.control().floors.get(fragment, 0)
        try:
            return head, read(head)
        except UNREADABLE:
            if ledger.control().floors.get(fragment, 0) == floor and head.version >= floor:
                raise
            head = ledger.head(fragment)
    return head, read(head)
