"""Which snapshots exist, and pinning a version of every fragment."""

from farflung.core import keys
from farflung.core.control import Change, Checkpoint, Control
from farflung.core.errors import ConflictError, UnavailableError
from farflung.core.records import Commit
from farflung.core.wire import check_name
from farflung.ledger.ledger import Ledger

_ATTEMPTS = 8


def snapshot_commits(ledger: Ledger, fragment: int, up_to: int, above: int = -1) -> list[Commit]:
    """The commits that have a stored snapshot, newest first. A rollback that lost its race leaves one that has not."""
    found = {entry.key for entry in ledger.store.entries(keys.payloads("snapshots", fragment))}
    versions = {version for key in found if (version := keys.version_of(key)) and above < version <= up_to}
    commits = [ledger.require_commit(fragment, version) for version in sorted(versions, reverse=True)]
    commits = [c for c in commits if keys.snapshot(fragment, c.version, c.token, "values") in found]
    return commits + ([ledger.require_commit(fragment, 0)] if above < 0 else [])


def published(ledger: Ledger, checkpoint: str | None = None) -> list[Commit]:
    """The newest version of each fragment, or a checkpoint's. A recorded rollback counts as done."""
    ledger.require_genesis()
    heads = [] if checkpoint else ledger.heads()
    control = ledger.control()
    if checkpoint:
        return [ledger.require_commit(*place) for place in enumerate(control.checkpoint(checkpoint).versions)]
    return [
        ledger.require_commit(head.fragment, control.rollback.versions[head.fragment])
        if control.rollback and head.epoch < control.epoch
        else head
        for head in heads
    ]


def pin(ledger: Ledger, name: str, author: str) -> Control:
    """Record a checkpoint without stopping anyone. A name that is already pinned stays as it is."""
    check_name(name, "checkpoint name")
    if ledger.genesis() is None:
        raise ConflictError("the run has no weights to pin yet; wait until a learner has joined")
    for _ in range(_ATTEMPTS):
        control = ledger.control()
        if name in control.checkpoints:
            return control
        commits = published(ledger)
        for _ in range(_ATTEMPTS):  # two equal sweeps show that these versions all stood at one moment
            commits, before = published(ledger), commits
            if commits == before:
                break
        if control.rollback and any(commit.epoch < control.epoch for commit in commits):
            raise ConflictError("a rollback is still under way; pin the checkpoint once a synchronizer has done it")
        if ledger.control().epoch != control.epoch:
            continue
        checkpoint = Checkpoint(
            name=name,
            versions=tuple(commit.version for commit in commits),
            snapshots=tuple(snapshot_commits(ledger, c.fragment, c.version)[0].version for c in commits),
            tokens=max(commit.tally.total for commit in commits),
        )
        control = ledger.amend(Change(action="checkpoint", name=name, checkpoint=checkpoint), author)
        if name in control.checkpoints:
            return control
    raise UnavailableError("clean-up kept overtaking the checkpoint; raise keep_versions and try again")
