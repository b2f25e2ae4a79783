"""Restarts, newcomers, and the saves that serve them."""

from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

from farflung.ledger import snapshots
from farflung.ledger.cleanup import Cleaner
from farflung.ledger.ledger import Ledger
from farflung.numerics.state_dicts import pack_tree, unpack_tree
from farflung.protocol.learner import saves
from farflung.schema.errors import CorruptError, UsageError
from support.cluster import Learner, assert_same, small_model, step_until


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def wide_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 4))


def moments(learner):
    state = learner.optimizer.state
    return {f"{name}.{k}": v for name, p in learner.model.named_parameters() for k, v in state[p].items()}


def test_a_clean_restart_repeats_nothing(cluster):
    cluster.start(sync_every=1000, fragments=4)
    first = Learner(cluster, "a", wide_model(), state={"data": Holder(41)})
    for _ in range(7):
        first.step()
    first.run.leave()
    assert sum("part" in entry.key for entry in cluster.ledger.store.entries("saves/")) > 1

    data = Holder()
    again = Learner(cluster, "a", wide_model(), state={"data": data})
    assert (again.run.resumed, again.run.steps, again.run.data_seed, data.value) == (True, 7, first.run.data_seed, 41)
    assert_same(moments(again), moments(first), rtol=2**-4 + 2**-8)  # saves keep three bits of the mantissa
    assert again.run.tokens == 7 * 16

    untouched = Learner(cluster, "a", wide_model(), state={"data": Holder()}, restore=False)
    assert not untouched.run.resumed and not untouched.optimizer.state
    assert untouched.run.data_seed != first.run.data_seed


def test_a_newcomer_starts_from_a_peers_optimizer(cluster):
    cluster.start(sync_every=3)
    peer = Learner(cluster, "peer", state={"data": Holder(41)})
    step_until([peer], lambda: cluster.version() >= 1, "a round")
    peer.run.leave()
    data = Holder()
    newcomer = Learner(cluster, "new", state={"data": data})
    assert_same(moments(newcomer), moments(peer))
    assert (newcomer.run.resumed, newcomer.run.steps, data.value) == (False, 0, None)

    model = small_model()
    assert not Learner(cluster, "other", model, torch.optim.SGD(model.parameters(), momentum=0.9)).optimizer.state


def test_a_newcomer_shows_its_phase_and_survives_clean_up_during_its_download(cluster, monkeypatch):
    cluster.start(sync_every=2, fragments=1, keep_versions=0, snapshot_every=2)
    peer, read_values, seen = Learner(cluster, "peer"), snapshots.read_values, []
    step_until([peer], lambda: cluster.version() >= 3, "rounds")

    def overtaken(ledger, commit, *args):
        if not seen:
            step_until([peer], lambda: cluster.learner("new").detail, "the newcomer in the status")
            seen.append((cluster.state_of("new"), cluster.learner("new").detail))
            cleaner = Cleaner(Ledger.open(cluster.store), "test")
            step_until([peer], lambda: cleaner.fragments([0]).floors.get(0, 0) > commit.version + 2, "clean-up")
        return read_values(ledger, commit, *args)

    monkeypatch.setattr(snapshots, "read_values", overtaken)
    newcomer = Learner(cluster, "new")
    assert seen == [("joining", "downloading the weights")]
    step_until([peer, newcomer], lambda: cluster.just_merged() == {"peer", "new"}, "both in a round")


def test_old_saves_go_and_a_damaged_or_diverged_one_is_not_used(cluster, monkeypatch):
    monkeypatch.setattr(saves, "MIN_GAP_S", 0.0)
    cluster.start(sync_every=2)
    learner, store = Learner(cluster, "a"), cluster.ledger.store
    step_until([learner], lambda: learner.run.steps > 60 and cluster.version() > 1, "many saves")
    for state in learner.optimizer.state.values():
        state["exp_avg"].fill_(torch.nan)
    learner.run.step(tokens=1)
    learner.run.leave()
    assert len(store.entries("saves/")) <= 4
    assert all(tensor.isfinite().all() for tensor in moments(Learner(cluster, "a")).values())

    for entry in store.entries("saves/"):
        store.put(entry.key, b"damaged")
    fresh = Learner(cluster, "a")
    assert not fresh.run.resumed and not fresh.optimizer.state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"x": Holder(object())}, r"state\['x'\] cannot be saved: a object"),
        ({"x": 3}, "needs state_dict"),
        ([], "dict"),
    ],
)
def test_state_that_cannot_be_saved_is_refused_at_join(cluster, state, message):
    with pytest.raises(UsageError, match=message):
        Learner(cluster.init(), "a", state=state)


def test_what_schedulers_and_loaders_hold_survives_without_pickle():
    plain = {
        "milestones": Counter({10: 1}),
        (1, "a"): [1.5, None, b"x", {3}, (1, (2,)), deque([1], 5), torch.bfloat16],
        "generator": np.random.default_rng(1).bit_generator.state,
    }
    assert unpack_tree(pack_tree(plain)) == plain
    assert type(unpack_tree(pack_tree(plain))["milestones"]) is Counter
    tensors = {"rng": torch.get_rng_state(), "none": torch.empty(0, 2), "t": torch.randn(3, 2).bfloat16().t()}
    assert_same(unpack_tree(pack_tree(tensors)), tensors)
    assert unpack_tree(pack_tree([np.arange(6).reshape(2, 3), np.float64(2)]))[0].tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(CorruptError):
        unpack_tree(pack_tree(tensors)[:-3])
