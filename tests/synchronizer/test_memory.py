"""A synchronizer keeps 8 bytes a parameter, and what does not fit on disk."""

import pytest

from farflung.ledger.verify import verify
from support.cluster import EXACT, Learner, step_until


def states(synchronizer):
    return [owned._state for owned in synchronizer._driver.owned_fragments()]


def is_in_a_file(vector):
    with open("/proc/self/maps") as maps:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "(deleted)" in line]
    return any(start <= vector.data_ptr() < stop for start, stop in spans)


@pytest.mark.parametrize(("settings", "size"), [({}, 8), (EXACT, 12)])
def test_the_outer_state_is_narrow_only_beside_a_coarse_codec(cluster, settings, size):
    synchronizer = cluster.init(sync_every=2, fragments=1, snapshot_every=2, **settings).sync()
    step_until([Learner(cluster, "a")], lambda: cluster.version() >= 5, "rounds")
    (state,) = states(synchronizer)
    assert state.nbytes == size * state.shape.numel and not is_in_a_file(state.residual)
    assert not verify(cluster.ledger).problems


def test_fragments_beyond_its_memory_spill_to_disk_and_merge_to_the_same_bits(cluster):
    synchronizer = cluster.init(sync_every=2, fragments=3).sync(memory_bytes=3000)
    step_until([Learner(cluster, "a")], lambda: cluster.version() >= 5, "rounds")
    assert {is_in_a_file(state.residual) for state in states(synchronizer)} == {True, False}
    report = verify(cluster.ledger)
    assert not report.problems and report.replayed >= 15
