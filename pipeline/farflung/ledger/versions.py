"""Reading a version of a fragment back: from a snapshot, through the commits after it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from farflung.core import keys
from farflung.core.errors import CorruptError
from farflung.core.records import Commit
from farflung.ledger import snapshots
from farflung.ledger.ledger import Ledger
from farflung.ledger.pins import snapshot_commits
from farflung.numerics import changes
from farflung.numerics.merge import Source
from farflung.numerics.outer import OuterState
from farflung.numerics.values import Shape, Values
from farflung.transport.store import MissingError

log = logging.getLogger(__name__)
T = TypeVar("T")

_CHASES = 8


def fetch_update(ledger: Ledger, commit: Commit, shape: Shape) -> bytes:
    if commit.update is None:
        # A rollback is read from its own snapshot. We come from an older one only if clean-up has deleted that.
        raise MissingError(keys.snapshot(commit.fragment, commit.version, commit.token, "values"))
    return ledger.get(commit.update, shape.size_limit)


def check_values(values: Values, commit: Commit) -> None:
    if values.hash() != commit.hash:
        raise CorruptError(f"version {commit.version} of fragment {commit.fragment} does not come to its recorded hash")


def replay(ledger: Ledger, state: OuterState, commit: Commit, strict: bool = False) -> None:
    """Take `state` through a commit. Unless `strict`, lost contributions cost the momentum and not the run."""
    shape, update = state.shape, fetch_update(ledger, commit, state.shape)
    sources = [Source(m.stored.size, partial(ledger.get, m.stored, shape.size_limit), m.share) for m in commit.merged]
    try:
        if commit.recipe is None:
            raise CorruptError("a commit has no merge coefficients")
        state.replay(commit.recipe, sources, update)
    except (MissingError, CorruptError) as error:
        # Clean-up may simply have overtaken us, in which case a newer snapshot has it all.
        if strict or ledger.control().floors.get(commit.fragment, 0) >= commit.version:
            raise
        log.warning("fragment %d: the momentum misses version %d, since %s", commit.fragment, commit.version, error)
        changes.apply(update, shape, state.values)
    check_values(state.values, commit)


def _from_snapshots(
    ledger: Ledger, target: Commit, start: Callable[[Commit], T], advance: Callable[[T, Commit], None]
) -> T:
    """Work forward from the newest snapshot that can be read."""
    failures: list[CorruptError | MissingError] = []
    for snapshot in snapshot_commits(ledger, target.fragment, target.version):
        try:
            state = start(snapshot)
        except (CorruptError, MissingError) as error:
            failures.append(error)
            continue
        for version in range(snapshot.version + 1, target.version + 1):
            advance(state, target if version == target.version else ledger.require_commit(target.fragment, version))
        return state
    raise failures[0]


def values_at(ledger: Ledger, target: Commit, shape: Shape, pinned: bool = False) -> Values:
    def advance(values: Values, commit: Commit) -> None:
        changes.apply(fetch_update(ledger, commit, shape), shape, values)

    values = _from_snapshots(ledger, target, lambda at: snapshots.read_values(ledger, at, shape, pinned), advance)
    check_values(values, target)
    return values


def outer_at(ledger: Ledger, target: Commit, shape: Shape) -> OuterState:
    def advance(state: OuterState, commit: Commit) -> None:
        replay(ledger, state, commit)

    return _from_snapshots(ledger, target, lambda at: snapshots.read_outer(ledger, at, shape), advance)


def newest(ledger: Ledger, fragment: int, read: Callable[[Commit], T]) -> tuple[Commit, T]:
    """Read the head. If clean-up deletes what we need meanwhile, a newer snapshot exists, so start again."""
    head = ledger.head(fragment)
    for _ in range(_CHASES):
        floor = ledger.control().floors.get(fragment, 0)
        try:
            return head, read(head)
        except MissingError:
            if ledger.control().floors.get(fragment, 0) == floor and head.version >= floor:
                raise
            head = ledger.head(fragment)
    return head, read(head)
