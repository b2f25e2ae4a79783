"""Reading versions back, pinning, cleaning up and verifying, on a run that is built here round by round."""

import os

import pytest
import torch

from farflung.core import keys
from farflung.core.control import Change
from farflung.core.errors import CorruptError, NotFoundError
from farflung.core.layout import TensorSpec, plan_layout
from farflung.core.records import Bundle, Commit, Genesis, Merged, Part, Shaped
from farflung.core.settings import Settings
from farflung.ledger import bundles, versions
from farflung.ledger.cleanup import Cleaner
from farflung.ledger.ledger import Ledger
from farflung.ledger.pins import pin
from farflung.ledger.snapshots import Spooled
from farflung.ledger.verify import verify
from farflung.ledger.weights import read_weights
from farflung.numerics import changes, merge
from farflung.numerics.outer import OuterState
from farflung.numerics.values import Shape, Values
from farflung.transport.store import MissingError
from farflung.transport.urls import open_store

FROZEN = torch.arange(50, dtype=torch.bfloat16).view(5, 10)
LAYOUT = plan_layout(
    [
        TensorSpec(name="weight", shape=(10, 10), dtype="float32", role="trainable"),
        TensorSpec(name="base", shape=(5, 10), dtype="bfloat16", role="frozen"),
        TensorSpec(name="count", shape=(), dtype="int64", role="exact buffer"),
    ],
    fragments=1,
)
SHAPE = Shape(LAYOUT, 0)
SNAPSHOT_EVERY = 3


class History:
    """A run of one fragment, with the hashes and weights that each version had when it was made."""

    def __init__(self, root):
        self.ledger = ledger = Ledger.create(open_store(root), Settings(keep_versions=2, keep_saves=1))
        self.state = OuterState.at_rest(SHAPE, Values(torch.zeros(SHAPE.numel), [torch.tensor([0])]))
        self.weights = [torch.zeros(10, 10)]
        self._random = torch.Generator().manual_seed(0)
        token, tensors = ledger.runtime.token(), (Shaped(shape=(5, 10), dtype="bfloat16"),)
        parts = []
        for number, (piece,) in enumerate(bundles.plan_parts(tensors, part_bytes=64)):
            payload = bundles.encode_part([FROZEN.view(-1)[piece.start : piece.stop]])
            parts.append(Part(stored=ledger.put(keys.initial(token, f"base-{number}"), payload), pieces=(piece,)))
        Spooled(self.state.values).upload(ledger, 0, 0, token)
        genesis = Genesis(
            run=ledger.manifest.run,
            token=token,
            time=0,
            learner="a",
            layout=LAYOUT,
            hashes=(self.state.values.hash(),),
            base=Bundle(tensors=tensors, parts=tuple(parts)),
            fingerprints=(),
        )
        ledger.write_once(keys.GENESIS, genesis)

    def grow(self, rounds):
        for _ in range(rounds):
            self._round()

    def _round(self):
        ledger, state, head = self.ledger, self.state, self.ledger.head(0)
        version, token = head.version + 1, ledger.runtime.token()
        change = torch.zeros(SHAPE.numel)
        change[:100].normal_(generator=self._random)
        payload = changes.encode(change, "int4", {0: torch.tensor([version])})
        stored = ledger.put(keys.contribution(0, head.version, "a", token), payload)
        merged = (Merged(learner="a", stored=stored, steps=1, tokens=1, weight=1, share=1, norm=1),)
        norms = merge.measure(payload, SHAPE, state.values.buffers).view(1, -1)
        update, recipe = state.step(Settings(), merged, [merge.Source(len(payload), lambda: payload, 1)], norms)
        commit = Commit(
            run=head.run,
            token=token,
            time=0,
            fragment=0,
            version=version,
            hash=state.values.hash(),
            parent=head.token,
            outer_hash=state.outer_hash(),
            update=ledger.put(keys.update(0, version, token), update),
            recipe=recipe,
            merged=merged,
        )
        ledger.write_once(keys.commit(0, version), commit)
        self.weights.append(state.values.parameters[:100].view(10, 10).clone())
        if version % SNAPSHOT_EVERY == 0:
            Spooled.of(state).upload(ledger, 0, version, token)

    def stored_keys(self, kind, version):
        return [e.key for e in self.ledger.store.entries(keys.payloads(kind, 0)) if keys.version_of(e.key) == version]

    def stored_versions(self, kind):
        return sorted({keys.version_of(entry.key) for entry in self.ledger.store.entries(keys.payloads(kind, 0))})

    def damage(self, kind, version):
        for key in self.stored_keys(kind, version):
            data = self.ledger.store.get(key, 1 << 20)
            self.ledger.store.put(key, data[:-1] + bytes([data[-1] ^ 1]))

    def assert_reads(self, version, checkpoint=None):
        found = read_weights(Ledger(self.ledger.store), checkpoint)
        expected = {"weight": self.weights[version], "base": FROZEN, "count": torch.tensor(version)}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def history(tmp_path):
    history = History(tmp_path)
    history.grow(4)
    return history


def test_every_version_reads_back_to_the_bit_with_its_outer_state(tmp_path):
    history = History(tmp_path)
    for version in range(8):
        history.assert_reads(version)
        assert versions.outer_at(history.ledger, history.ledger.head(0), SHAPE).outer_hash() == (
            history.state.outer_hash()
        )
        history.grow(1)
    report = verify(history.ledger)
    assert (report.commits, report.replayed, report.problems) == (8, 8, [])


def test_a_damaged_snapshot_is_passed_over_and_never_becomes_the_floor(history):
    history.grow(4)
    history.damage("snapshots", 6)
    history.assert_reads(8)
    assert Cleaner(history.ledger, "test").fragments([0]).floors == {0: 3}
    history.assert_reads(8)


def test_a_damaged_update_is_never_applied(history):
    history.damage("updates", 4)
    with pytest.raises(CorruptError, match=history.stored_keys("updates", 4)[0]):
        read_weights(history.ledger)


def test_a_lost_contribution_costs_the_momentum_and_not_the_weights(history, caplog):
    history.ledger.store.delete(history.stored_keys("contributions", 4))
    assert versions.outer_at(history.ledger, history.ledger.head(0), SHAPE).values.hash() == history.state.values.hash()
    assert "the momentum misses version 4" in caplog.text


def test_cleaning_keeps_recent_and_pinned_versions_and_every_record(history):
    pin(history.ledger, "early", "test")
    history.grow(7)
    assert pin(history.ledger, "early", "test").checkpoint("early").versions == (4,)
    assert Cleaner(history.ledger, "test").fragments([0]).floors == {0: 9}
    assert history.stored_versions("snapshots") == [3, 9]
    assert history.stored_versions("updates") == history.stored_versions("contributions") == [4, 10, 11]
    history.assert_reads(11)
    history.assert_reads(4, "early")
    report = verify(history.ledger)
    assert (report.commits, report.problems) == (11, [])
    history.ledger.amend(Change(action="unpin", name="early"), "test")
    Cleaner(history.ledger, "test").fragments([0])
    assert history.stored_versions("snapshots") == [9]
    with pytest.raises(NotFoundError, match="no checkpoint is named 'early'"):
        read_weights(history.ledger, "early")


def overtake(history, monkeypatch, method):
    """Just before the next call of a ledger's method, the run moves on and is cleaned up."""
    original = getattr(Ledger, method)

    def late(*args):
        monkeypatch.setattr(Ledger, method, original)
        history.grow(4)
        Cleaner(history.ledger, "test").fragments([0])
        return original(*args)

    monkeypatch.setattr(Ledger, method, late)


def test_a_reader_that_clean_up_overtakes_gets_a_newer_version(history, monkeypatch):
    overtake(history, monkeypatch, "get")
    history.assert_reads(8)


def test_a_checkpoint_that_clean_up_overtakes_is_taken_again(history, monkeypatch):
    overtake(history, monkeypatch, "amend")
    assert pin(history.ledger, "name", "test").checkpoint("name").versions == (8,)
    history.assert_reads(8, "name")


def test_a_recorded_rollback_is_what_readers_get(history):
    pin(history.ledger, "good", "test")
    history.grow(2)
    history.ledger.amend(Change(action="rollback", name="good"), "test")
    history.assert_reads(4)


def test_strays_go_and_live_or_recent_saves_stay(history, tmp_path):
    store, loser = history.ledger.store, keys.initial("0" * 16, "base-0")
    saves = [keys.save(name, 1, 1, "state") for name in ("live", "old", "recent")]
    for modified, key in enumerate([loser, *saves]):
        store.put(key, b"x")
        os.utime(tmp_path / key, (modified, modified))
    Cleaner(history.ledger, "test").strays(live=None)
    assert [store.exists(key) for key in (loser, *saves)] == [False, True, True, True]
    Cleaner(history.ledger, "test").strays(live=["live"])
    assert [store.exists(key) for key in saves] == [True, False, True]
    history.assert_reads(4)


@pytest.mark.parametrize("kind", keys.PAYLOAD_KINDS)
def test_verify_names_a_damaged_payload(history, kind):
    history.damage(kind, 3)
    (problem,) = verify(history.ledger).problems
    assert f"{keys.payloads(kind, 0)}{3:012d}" in problem


def test_verify_sees_past_a_gap_in_a_chain(history):
    for name in "abc":
        history.ledger.amend(Change(action="pause", name=name), "test")
    gone = [keys.amendment(1), keys.commit(0, 1)]
    history.ledger.store.delete(gone)
    problems = verify(Ledger(history.ledger.store)).problems
    assert [key in problem for key, problem in zip(gone, problems, strict=True)] == [True, True]


def test_a_rollback_whose_snapshot_was_cleaned_up_counts_as_missing_so_that_readers_move_on(history):
    rollback = history.ledger.head(0).model_copy(update={"update": None, "rollback": "name"})
    with pytest.raises(MissingError, match="snapshots/"):
        versions.fetch_update(history.ledger, rollback, SHAPE)
