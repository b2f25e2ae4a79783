"""The modules' extra state that goes with the published weights. It cannot be merged, so it is one learner's."""

from collections.abc import Sequence

from farflung.ledger.ledger import Ledger
from farflung.ledger.saves import newest_first
from farflung.schema import keys
from farflung.schema.errors import CorruptError
from farflung.schema.records import Commit, Save

_LISTINGS = 3
_CANDIDATES = 8


def read_extra_state(ledger: Ledger, commits: Sequence[Commit]) -> dict[str, bytes]:
    """From the last save of the learner with the largest share in these, or else any other, or else the run's start."""
    initial = ledger.require_genesis().extra_state
    if not initial or not any(commit.version for commit in commits):
        return initial
    shares: dict[str, float] = {}
    for entry in (entry for commit in commits for entry in commit.merged):
        shares[entry.learner] = shares.get(entry.learner, 0.0) + entry.share
    for _ in range(_LISTINGS):
        saves = newest_first(ledger.saves(keys.SAVES), "state")
        saves.sort(key=lambda one: -shares.get(keys.learner_of_save(one.key), 0.0))
        for found in saves[:_CANDIDATES]:
            try:
                save = ledger.read(found.key, Save)
            except CorruptError:
                continue
            if save is None:  # its owner has just replaced it
                break
            if save.extra_state:
                return initial | save.extra_state
        else:
            break
    return initial
