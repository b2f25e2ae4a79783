"""Models of 8B to 235B on the meta device, as one of up to 64 ranks under FSDP2 and PyTorch's fake process group.

Everything of a join and a step runs here that needs no values. The other ranks' reports are worked out.
"""

import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from farflung.learner.disk_cache import DiskCache
from farflung.learner.model import optimizers, replica, tensors
from farflung.learner.model.replica import Replica
from farflung.learner.model.sharding import dtensors
from farflung.learner.model.sharding.regions import Region
from farflung.learner.ranks.group import RankGroup
from farflung.learner.saves.optimizer_parts import OptimizerParts
from farflung.numerics.values import FragmentValues
from farflung.schema import keys
from farflung.schema.layout import BLOCK, plan_layout
from farflung.schema.records import Part, PayloadRef
from farflung.schema.settings import Settings
from farflung.schema.wire import MAX_RECORD_BYTES, pack
from farflung_services.preflight.job import Job
from farflung_services.preflight.plan import make_plan

LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8}
MODELS = {
    "llama": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "llama 70B": LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "qwen3_moe": {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_hidden_layers": 94, "num_experts": 128}
    | {"num_attention_heads": 64, "head_dim": 128},
}
RANK = 5


class Echo:
    """A transport on which every other rank says what this one does."""

    def __init__(self, size):
        self.members, self.rank, self.gathered_bytes, self.exchanged_bytes = list(range(size)), RANK, 0, 0

    def listen(self, deliver):
        pass

    def all_gather(self, message):
        self.gathered_bytes += len(message) * len(self.members)
        return [message] * len(self.members)

    def device_for(self, models):
        return models

    def all_to_all(self, incoming, outgoing, sizes_in, sizes_out):
        self.exchanged_bytes += len(outgoing)


class Peers(RankGroup):
    def __init__(self, size, model):
        super().__init__(Echo(size))
        self._forms = {dtensors.region_of(p, True): (tuple(p.shape), tuple(p.placements)) for p in model.parameters()}

    def all_gather(self, value):
        reports = super().all_gather(value)
        if isinstance(value, list) and isinstance(value[0], list) and isinstance(value[0][0], Region):
            return [([self._region(one, rank) for one in value[0]], value[1]) for rank in range(self.size)]
        if isinstance(value, list) and isinstance(value[1], str):  # its tensor-parallel leader, and what it trains
            return [(rank, value[1] if rank == RANK else rank) for rank in range(self.size)]
        return reports

    def _region(self, ours, rank):
        return dtensors._region(*self._forms[ours], (self.size,), (rank,)) if ours in self._forms else ours


@contextmanager
def joined(name, ranks):
    from transformers import AutoConfig, AutoModelForCausalLM

    dist.init_process_group("fake", rank=RANK, world_size=ranks, store=FakeStore())
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name.split()[0], **MODELS[name]))
        mesh = dist.init_device_mesh("cpu", (ranks,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        found = Replica(Peers(ranks, model), model, optimizer)
        found.io_ranks = list(range(ranks))
        found.use_layout(plan_layout(found.shard_map.specs, None, whole_matrices=True))
        for parameter in model.parameters():
            moments = {key: torch.empty_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
        yield found
    finally:
        dist.destroy_process_group()


def python_calls(work):
    calls = [0]
    sys.setprofile(lambda frame, event, argument: calls.__setitem__(0, calls[0] + (event == "call")))
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls[0]


@pytest.fixture(autouse=True)
def _values_are_not_needed(monkeypatch):
    monkeypatch.setattr(tensors, "_check_usable", lambda name, tensor: None)
    monkeypatch.setattr(replica, "check_placements", lambda ranks, model: None)
    monkeypatch.setattr(optimizers, "is_wrapper", lambda tensor: False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "billions", "fragments"),
    [("llama", 8, 8.03, 30), ("llama 70B", 64, 70.55, 263), ("qwen3_moe", 64, 235.09, 876)],
)
def test_a_real_shape_is_laid_out_shared_stepped_and_saved(name, ranks, billions, fragments):
    with joined(name, ranks) as found, torch.no_grad():
        layout, transport = found.layout, found.ranks.transport
        assert (round(layout.parameters / 1e9, 2), len(layout.fragments)) == (billions, fragments)
        assert found.shard_map.data_ranks == ranks and not found.shard_map.has_replicas
        assert max(one.numel for one in layout.fragments) < 1.15 * 2**28 and len(pack(layout)) < MAX_RECORD_BYTES / 100
        assert sum(share.shape.numel for share in found.shares) == pytest.approx(layout.parameters / ranks, rel=0.01)
        for share, fragment in list(zip(found.shares, layout.fragments, strict=True))[RANK::ranks]:
            assert len(share.owners) == fragment.numel // BLOCK
            assert (share.owners == RANK).nonzero()[0].tolist() == share.blocks.indices().tolist()
        planned = make_plan(Job(layout.parameters, 10, 3, 10_000, ranks=ranks, nodes=ranks // 8), Settings())
        assert planned.fragments == fragments

        flat = torch.empty(found.largest_share, device="meta")

        def interval():
            for index, share in enumerate(found.shares):
                values = FragmentValues(flat[: share.shape.numel], [])
                found.capture(index, values)
                found.adopt(index, 0.5, values.parameters, values)

        interval()
        transport.gathered_bytes = transport.exchanged_bytes = 0
        pieces = sum(len(fragment.pieces) for fragment in layout.fragments)
        assert python_calls(interval) < 400 * pieces  # most of them are the meta device's own
        assert transport.gathered_bytes == 0 and transport.exchanged_bytes < layout.parameters / ranks / 1000

        parts = OptimizerParts(found, None, DiskCache())
        save, plan = parts.describe("compact"), parts.plan()
        assert transport.gathered_bytes < 8 * len(save.slots) * ranks
        assert sum(piece.numel for part in plan for piece in part) == 2 * layout.parameters + len(layout.tensors)
        ref = PayloadRef(key=keys.save("a" * 63, 1, 1, "0" * 32, "part-000000"), hash="0" * 32, size=1 << 26)
        bundle = save.bundle.model_copy(update={"parts": tuple(Part(ref=ref, pieces=pieces) for pieces in plan)})
        assert len(pack(save.model_copy(update={"bundle": bundle}))) < MAX_RECORD_BYTES / 4
