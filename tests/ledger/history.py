"""A stored run that is built round by round, with no learner or synchronizer."""

import torch

from farflung.ledger import bundles
from farflung.ledger.ledger import Ledger
from farflung.ledger.snapshots import Spooled
from farflung.ledger.weights import read_weights
from farflung.numerics import deltas, merge
from farflung.numerics.outer import OuterState
from farflung.numerics.outer_optimizers import OUTER_OPTIMIZERS
from farflung.numerics.values import FragmentShape, FragmentValues, named_dtype
from farflung.schema import keys
from farflung.schema.layout import plan_layout
from farflung.schema.records import Bundle, Commit, Genesis, Merged, Part, Shaped
from farflung.schema.settings import Settings
from farflung.schema.tensors import TensorSpec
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
SHAPE = FragmentShape(LAYOUT, 0)
SNAPSHOT_EVERY = 3


class History:
    """A run of one fragment, with the hashes and weights that each version had when it was made."""

    def __init__(self, root, **settings):
        self.ledger = ledger = Ledger.create(open_store(root), Settings(keep_versions=2, keep_saves=1, **settings))
        values = FragmentValues(torch.zeros(SHAPE.numel), [torch.tensor([0])])
        optimizer = OUTER_OPTIMIZERS[ledger.manifest.settings.outer_optimizer]
        self.state = OuterState.at_rest(SHAPE, values, optimizer, named_dtype(ledger.manifest.outer_dtype))
        self.weights = [torch.zeros(10, 10)]
        self._random = torch.Generator().manual_seed(0)
        nonce, tensors = ledger.runtime.nonce(), (Shaped(shape=(5, 10), dtype="bfloat16"),)
        parts = []
        for number, (piece,) in enumerate(bundles.plan_parts(tensors, part_bytes=64)):
            payload = bundles.encode_part([FROZEN.view(-1)[piece.start : piece.stop]])
            parts.append(Part(ref=ledger.put(keys.initial(nonce, f"base-{number}"), payload), pieces=(piece,)))
        Spooled(self.state.values).upload(ledger, 0, 0, nonce)
        genesis = Genesis(
            run=ledger.manifest.run,
            nonce=nonce,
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
        version, nonce = head.version + 1, ledger.runtime.nonce()
        pseudo_gradient = torch.zeros(SHAPE.numel)
        pseudo_gradient[:100].normal_(generator=self._random)
        payload = deltas.encode(pseudo_gradient, "int4", {0: torch.tensor([version])})
        ref = ledger.put(keys.contribution(0, head.version, "a", nonce), payload)
        merged = (Merged(learner="a", ref=ref, steps=1, tokens=1, weight=1, share=1, norm=1),)
        sources = [merge.Source(len(payload), lambda: payload, 1)]
        norms = merge.measure(payload, SHAPE, state.values.buffers).view(1, -1)
        update, outer_step = state.step(ledger.manifest.settings, merged, sources, norms)
        commit = Commit(
            run=head.run,
            nonce=nonce,
            time=0,
            fragment=0,
            version=version,
            hash=state.values.hash(),
            parent=head.nonce,
            outer_hash=state.outer_hash(),
            update=ledger.put(keys.update(0, version, nonce), update),
            outer_step=outer_step,
            merged=merged,
        )
        ledger.write_once(keys.commit(0, version), commit)
        self.weights.append(state.values.parameters[:100].view(10, 10).clone())
        if version % SNAPSHOT_EVERY == 0:
            Spooled.of(state).upload(ledger, 0, version, nonce)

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
