"""Regions and runs, against plain indexing."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from farflung.learner.model.sharding.regions import Region, Runs

MASKS = st.lists(st.booleans(), max_size=120)


def runs_of(mask):
    return Runs.of(np.flatnonzero(mask), np.flatnonzero(mask) + 1)


@given(MASKS, MASKS)
def test_an_overlap_picks_the_same_elements_from_both(first, second):
    ours, theirs = runs_of(first), runs_of(second)
    here, there = ours.overlap(theirs)
    both = np.intersect1d(ours.indices(), theirs.indices()).tolist()
    assert here.take(torch.from_numpy(ours.indices())).tolist() == both
    target = torch.full((theirs.numel,), -1)
    there.put(target, torch.tensor(both, dtype=torch.int64))
    assert target.tolist() == [index if index in both else -1 for index in theirs.indices()]


@given(MASKS, st.integers(0, 60), st.integers(0, 60))
def test_a_portion_is_a_slice_of_the_packed_order(mask, start, stop):
    assert runs_of(mask).portion(start, stop).indices().tolist() == np.flatnonzero(mask)[start:stop].tolist()


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=5), max_size=3))
def test_a_box_holds_what_indexing_would_give(masks):
    shape = [len(mask) for mask in masks]
    intervals = [tuple(zip(r.starts.tolist(), r.stops.tolist(), strict=True)) for r in map(runs_of, masks)]
    expected = np.arange(int(np.prod(shape))).reshape(shape)[np.ix_(*masks)]
    assert Region.box(shape, intervals).runs.indices().tolist() == expected.ravel().tolist()
