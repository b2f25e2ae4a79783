"""One rank of a learner in some kinds of parallelism: `python -m learner.model.layouts KIND...`.

Every kind trains the same model on the same batches, so each must take the same steps as a plain learner.
"""

import os
import sys
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

import farflung
from farflung.learner.model.sharding import dtensors
from farflung.learner.published_shards import PublishedShards
from farflung.ledger import versions
from farflung.ledger.ledger import Ledger
from farflung.ledger.weights import read_weights
from farflung.schema.errors import ModelMismatchError
from support.cluster import assert_same, batch

ROWS, FIRST_STEPS, STEPS = 8, 3, 9
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.0}
"""A large epsilon, so that a gradient's last bits do not decide a step's sign."""


class Model(nn.Module):
    """No width is a multiple of a block, so blocks straddle every kind of shard."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(0)
        base = nn.Linear(8, 8).requires_grad_(False)
        torch.manual_seed(seed)
        widths = {"a": (8, 72), "b": (72, 40), "c": (40, 72), "d": (72, 4)}
        self.layers = nn.ModuleDict({"base": base} | {name: nn.Linear(*pair) for name, pair in widths.items()})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x).tanh()
        return x


def adam(parameters):
    return torch.optim.AdamW([p for p in parameters if p.requires_grad], **ADAM)


class Plain:
    data_rank, data_ranks = 0, 1

    def __init__(self, seed, dtype=torch.float32):
        self.dtype = dtype
        self.model = self.wrap(Model(seed).to(dtype))
        self.optimizer = self.make_optimizer()

    def wrap(self, model):
        return model

    def make_optimizer(self):
        return adam(self.model.parameters())

    def shares_data(self, mesh=None):
        self.data_rank, self.data_ranks = (mesh.get_local_rank(), mesh.size()) if mesh else (rank(), size())

    def forward(self, inputs):
        return self.model(inputs)

    def train(self, inputs, targets):
        (loss := mse_loss(self.forward(inputs), targets)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.forward(inputs)  # an evaluation, which leaves gathered copies behind
        return loss

    def steps(self, run, first, last):
        for step in range(first, last):
            inputs, targets = (part.chunk(self.data_ranks)[self.data_rank] for part in batch(0, step, ROWS))
            loss = self.train(inputs.to(self.dtype), targets.to(self.dtype))
            if run:
                run.step(tokens=len(inputs), loss=loss)

    def weights(self):
        return {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in self.model.state_dict().items()}


rank, size = dist.get_rank, dist.get_world_size


class Zero(Plain):
    def wrap(self, model):
        self.shares_data()
        return nn.parallel.DistributedDataParallel(model)

    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        trainable = [p for p in self.model.parameters() if p.requires_grad]
        return ZeroRedundancyOptimizer(trainable, torch.optim.AdamW, **ADAM)

    def weights(self):
        return self.model.module.state_dict()


def tensor_parallel(model, mesh):
    styles = zip("abcd", [ColwiseParallel(), RowwiseParallel()] * 2, strict=True)
    return parallelize_module(model, mesh, {f"layers.{name}": style for name, style in styles})


class TP(Plain):
    def wrap(self, model):
        return tensor_parallel(model, init_device_mesh("cpu", (size(),)))


class FSDPWithTP(Plain):
    def wrap(self, model):
        mesh = init_device_mesh("cpu", (2, size() // 2), mesh_dim_names=("outer", "inner"))
        self.shares_data(mesh["outer"])
        return fully_shard(tensor_parallel(model, mesh["inner"]), mesh=mesh["outer"])


class HSDP(Plain):
    def wrap(self, model):
        self.shares_data()
        return fully_shard(model, mesh=init_device_mesh("cpu", (2, size() // 2), mesh_dim_names=("x", "y")))


class Experts(Plain):
    """Sharded by their last dimension, over ranks that each have a batch of their own."""

    def wrap(self, model):
        self.shares_data()
        mesh, self._plain = init_device_mesh("cpu", (size(),), mesh_dim_names=("ep",)), Model()
        for layer in model.layers.values():
            for name, p in list(layer.named_parameters()):
                sharded = distribute_tensor(p.detach(), mesh, [Shard(p.dim() - 1)])
                setattr(layer, name, nn.Parameter(sharded, p.requires_grad))
        return model

    def forward(self, inputs):
        whole = {name: p.full_tensor(grad_placements=[Partial("avg")]) for name, p in self.model.named_parameters()}
        return torch.func.functional_call(self._plain, whole, inputs)


class Pipeline(Plain):
    """Two stages. With four ranks, FSDP2 shards each."""

    def wrap(self, model):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        mesh = init_device_mesh("cpu", (2, size() // 2), mesh_dim_names=("pp", "dp"))
        self._stage = mesh["pp"].get_local_rank()
        self.shares_data(mesh["dp"])
        for name in (["c", "d"], ["base", "a", "b"])[self._stage]:
            del model.layers[name]
        if size() > 2:
            fully_shard(model, mesh=mesh["dp"])
        stage = PipelineStage(model, self._stage, 2, torch.device("cpu"), group=mesh.get_group("pp"))
        self._schedule = ScheduleGPipe(stage, 2, mse_loss)
        return model

    def train(self, inputs, targets):
        losses = []
        if self._stage:
            self._schedule.step(target=targets, losses=losses)
        else:
            self._schedule.step(inputs)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).mean() if losses else None


class FSDP1(Plain):
    def __init__(self, seed, dtype=torch.float32, **options):
        """With the original parameters, it keeps them in fp32 and computes in `dtype`."""
        mixed = MixedPrecision(param_dtype=dtype) if options and dtype != torch.float32 else None
        self._options = options | {"device_id": torch.device("cpu"), "mixed_precision": mixed}
        super().__init__(seed, torch.float32 if mixed else dtype)
        self.dtype = dtype

    def wrap(self, model):
        self.shares_data()
        for name in ("base", "b"):
            model.layers[name] = FullyShardedDataParallel(model.layers[name], **self._options)
        return FullyShardedDataParallel(model, **self._options)

    def weights(self):
        with FullyShardedDataParallel.summon_full_params(self.model):
            return {name: parameter.detach().clone() for name, parameter in self.model.named_parameters()}


class DeepSpeed(Plain):
    def __init__(self, seed, dtype=torch.float32, accumulation=None, **zero):
        import deepspeed

        import support.deepspeed_on_gloo  # noqa: F401

        self.shares_data()
        model, self.dtype = Model(seed), dtype
        config = {
            "train_micro_batch_size_per_gpu": ROWS // size(),
            "zero_optimization": zero | {"stage3_param_persistence_threshold": 100},
            "gradient_clipping": 0.0,
            "data_types": {"grad_accum_dtype": accumulation},
            "bf16": {"enabled": dtype == torch.bfloat16},
        }
        self.model, self.optimizer, *_ = deepspeed.initialize(
            model=model, optimizer=adam(model.parameters()), config=config
        )

    def train(self, inputs, targets):
        self.model.backward(loss := mse_loss(self.model(inputs).float(), targets.float()))
        self.model.step()
        return loss

    def weights(self):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return {name: parameter.detach().clone() for name, parameter in self.model.module.named_parameters()}


KINDS = {
    "zero": Zero,
    "tp": TP,
    "fsdp-tp": FSDPWithTP,
    "hsdp": HSDP,
    "experts": Experts,
    "pipeline": Pipeline,
    "fsdp1": FSDP1,
    "fsdp1-originals": partial(FSDP1, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    **{f"deepspeed-{stage}": partial(DeepSpeed, stage=stage) for stage in (1, 3)},
    "deepspeed-2-round-robin": partial(DeepSpeed, stage=2, round_robin_gradients=True),
    "deepspeed-3-bf16": partial(DeepSpeed, dtype=torch.bfloat16, stage=3),
    "deepspeed-1-bf16": partial(DeepSpeed, dtype=torch.bfloat16, accumulation="fp32", stage=1),
}


def in_the_default_mode(kind):
    """Trains in bf16 until every fragment has had some rounds."""
    learner = KINDS[kind](seed=1, dtype=torch.bfloat16)
    with farflung.join(learner.model, learner.optimizer, store=f"{kind}-default") as run:
        ledger, version = Ledger.open(f"{kind}-default"), torch.zeros(())
        while version < 3:
            time.sleep(0.02)  # the accelerator
            learner.steps(run, run.steps, run.steps + 1)
            dist.broadcast(version.fill_(min(head.version for head in ledger.heads())), 0)
    torch.save(weights_after_an_idle_step(learner), f"{kind}-default-{rank()}.pt")


def weights_after_an_idle_step(learner):
    """A step at a rate of 0 brings out what any master weights hold."""
    for group in learner.optimizer.param_groups:
        group["lr"] = 0.0
    learner.steps(None, 0, 1)
    return learner.weights()


def load_and_follow(kind):
    """Each rank keeps its own shards alone, and takes them from an old version to the newest by the updates."""
    learner, ledger = KINDS[kind](seed=3), Ledger.open(kind)
    shards = PublishedShards(ledger, learner.model, "early", exact=True)
    held = sum(len(packed) for _, packed in shards._by_name.values())
    assert held < 0.6 * sum(spec.numel for spec in ledger.genesis().layout.tensors)
    with mock.patch.object(versions, "values_at", pytest.fail):
        shards.move_to(ledger.heads())
    shards.fill_model()
    assert_same(learner.weights(), read_weights(ledger))
    farflung.load(learner.model, store=kind, checkpoint="early")
    assert_same(learner.weights(), read_weights(ledger, "early"))


def assert_refused(model, message):
    with pytest.raises(ModelMismatchError, match=message):
        farflung.join(model, store="unused")


def misplaced_dtensors():
    mesh, layer = init_device_mesh("cpu", (2,)), nn.Linear(4, 5, bias=False)
    rows = torch.zeros(2 + rank(), 4)  # PyTorch gives the first rank three of five
    layer.weight = nn.Parameter(DTensor.from_local(rows, mesh, [Shard(0)], shape=torch.Size([5, 4]), stride=(4, 1)))
    assert_refused(layer, "does not keep the DTensor 'weight'")
    chunks = dtensors._chunks
    with mock.patch.object(dtensors, "_chunks", lambda *given: chunks(*given)[::-1]):
        assert_refused(TP(seed=0).model, "does not keep the DTensor 'layers.a.weight'")
    dtensors._region.cache_clear()


def stages_with_the_same_names():
    torch.manual_seed(0)
    stage = nn.Linear(8, 8)
    optimizer = adam(stage.parameters())
    with pytest.raises(ModelMismatchError, match="taken for replicas"):  # noqa: SIM117
        with farflung.join(stage, optimizer, store="unused") as run:
            stage(batch(rank(), 0)[0]).square().mean().backward()
            optimizer.step()
            run.step(tokens=1)


def misplaced_flat_parameters():
    convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    assert_refused(FullyShardedDataParallel(convolution, device_id=torch.device("cpu")), "channels_last")
    model = FSDP1(seed=0).model
    assert_refused(model.module, "pass the outermost wrapper")
    infos = model._handle.flat_param._shard_param_infos
    model._handle.flat_param._shard_param_infos = [
        info._replace(offset_in_shard=info.offset_in_shard + 1) if info.offset_in_shard == 0 else info for info in infos
    ]
    assert_refused(model, "FSDP1 does not keep the parameter")


def stale_master_weights(kind):
    learner = KINDS[kind](seed=2, dtype=torch.bfloat16)
    last = learner.model.module.layers["d"].weight
    getattr(last, "ds_tensor", last).data.add_(1)
    assert_refused(learner.model, "master weights differ from a parameter of shape .4, 72.")
    farflung.load(learner.model, store=kind)
    assert_same(weights_after_an_idle_step(learner), read_weights(Ledger.open(kind)))


MISUSES = {
    "tp": misplaced_dtensors,
    "zero": stages_with_the_same_names,
    "fsdp1": misplaced_flat_parameters,
    **{kind: partial(stale_master_weights, kind) for kind in ("deepspeed-2-round-robin", "deepspeed-3")},
}
"""Tried in the processes that have that kind, which have already imported what it needs."""


def main(kinds):
    dist.init_process_group("gloo")
    for kind in kinds:
        learner = KINDS[kind](seed=1)
        farflung.join(learner.model, learner.optimizer, store=f"{kind}-new").leave()
        with farflung.join(learner.model, learner.optimizer, store=kind) as run:
            learner.steps(run, FIRST_STEPS, STEPS)
        torch.save(learner.weights(), f"{kind}-{os.environ['RANK']}.pt")
    for kind in kinds:
        if os.path.exists(f"{kind}-default"):
            in_the_default_mode(kind)
    for kind in kinds:
        if kind in ("fsdp-tp", "experts", "fsdp1"):
            load_and_follow(kind)
        if kind in MISUSES:
            MISUSES[kind]()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
