"""Contributions beyond a synchronizer's memory budget."""

import errno

import pytest

from farflung.ledger.verify import verify
from farflung.numerics.spool import Spool
from farflung_services.synchronizer import fragment
from support.cluster import Learner, step_until

LEARNERS = 10


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_they_merge_from_disk_or_else_from_the_store(cluster, monkeypatch, disk_is_full):
    def keep(spool, tape):
        spooled.append(tape.size)
        if disk_is_full:
            raise OSError(errno.ENOSPC, "full")
        return original(spool, tape)

    spooled, original = [], Spool.keep
    monkeypatch.setattr(Spool, "keep", keep)
    monkeypatch.setattr(fragment, "MIN_HELD_BYTES", 0)
    cluster.start(sync_every=4, quorum=LEARNERS, upload_codec="bf16")
    learners = [Learner(cluster, f"l{number}") for number in range(LEARNERS)]
    step_until(learners, lambda: cluster.version() >= 2, "two rounds")
    assert spooled and len(cluster.just_merged()) == LEARNERS
    assert not verify(cluster.ledger).problems  # which replays each round from the stored contributions
