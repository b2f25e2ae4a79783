"""What can be checked of the GPU paths without one."""

import os
import subprocess
import sys
from types import SimpleNamespace

import bitsandbytes
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from farflung.learner.model import devices
from farflung.learner.model.optimizers import Optimizers
from farflung.learner.model.sharding import topology
from farflung.learner.model.tensors import ModelTensors
from farflung.learner.ranks.gloo import exchange_device
from farflung.numerics.memory import MAPPED_BYTES, hide_from_forks, zeros
from support.cluster import AVERAGING, assert_same, small_model, train_step
from support.tools import ROOT


@pytest.mark.parametrize(
    ("backends", "models", "expected"),
    [
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cuda:3", "cuda:3"),
        ("cuda:gloo", "cuda:3", "cuda:3"),
        ("cpu:gloo,cuda:gloo", "cuda:3", "cpu"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cuda:nccl", "cpu", "cuda"),
    ],
)
def test_ranks_exchange_values_where_their_backend_takes_them(backends, models, expected):
    assert exchange_device(backends, torch.device(models)) == torch.device(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_forked_worker_gets_no_copy_of_pinned_memory():
    pinned = zeros(MAPPED_BYTES).fill_(7)
    hide_from_forks(pinned)
    values = pinned.numpy()
    child = os.fork()
    if child == 0:
        os._exit(int(values.max()))
    assert os.waitpid(child, 0)[1] == 0 and values.min() == 7


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the real one")
def test_the_cuda_tests_pass_on_a_strict_stand_in():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/learner/model/test_cuda.py"]
    environment = os.environ | {"STAND_IN_GPU": "1", "WITH_TRITON": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed, 2 skipped" in done.stdout, done.stdout + done.stderr


def test_a_wait_for_a_hung_device_ends_and_names_it(monkeypatch):
    monkeypatch.setattr(devices, "PATIENCE_S", 0.0)
    with pytest.raises(TimeoutError, match="the GPU has not finished"):
        devices._wait_for([0], 1)


def test_an_eight_bit_optimizer_that_came_with_state_steps_like_a_new_one_after_a_reset():
    used, new = small_model(), small_model()
    optimizers = [bitsandbytes.optim.AdamW8bit(one.parameters(), lr=1e-2, min_8bit_size=64) for one in (used, new)]
    train_step(used, optimizers[0], 0, 0)
    new.load_state_dict(used.state_dict())
    with torch.no_grad():
        Optimizers(optimizers[0], ModelTensors(used)).reset()
    for step in range(3):
        for model, optimizer in zip((used, new), optimizers, strict=True):
            train_step(model, optimizer, 1, step)
    assert_same(used.state_dict(), new.state_dict())


def test_joining_compiles_a_model_no_second_time(cluster):
    model, counter = small_model(), CompileCounter()
    loss = torch.compile(lambda inputs: model(inputs).sum(), backend=counter, fullgraph=True)
    with cluster.start(sync_every=100).join(model, None, "a") as run:
        for _ in range(8):
            loss(torch.randn(4, 8)).backward()
            run.step(tokens=1)
    assert counter.frame_count == 1 and not model._forward_pre_hooks


def test_a_pipeline_is_one_learner_where_a_mesh_does_not_know_its_root(monkeypatch):
    root = SimpleNamespace(mesh=torch.arange(4).view(2, 2), mesh_dim_names=("pp", "dp"), ndim=2)
    monkeypatch.setattr(topology.device_mesh._mesh_resources, "get_root_mesh", lambda mesh: root)
    assert sorted(topology._with_other_stages(SimpleNamespace(mesh=torch.tensor([2, 3])))) == [0, 1, 2, 3]


class WeightWithDynamicFloat8CastTensor(torch.Tensor):
    """Like torchao's, which would slow down every import of Transformers if it were installed."""

    def __new__(cls, tensor):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype)
        wrapper._tensor = tensor
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        result = function(args[0]._tensor, *args[1:], **kwargs or {})
        return cls(result) if function is torch.ops.aten.detach.default else result


def test_a_weight_that_is_gathered_in_float8_is_exchanged_exactly(cluster):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32, bias=False))
    expected = model[0].weight.detach().clone()
    model[0].weight = torch.nn.Parameter(WeightWithDynamicFloat8CastTensor(expected.clone()))
    cluster.start(**AVERAGING | {"outer_lr": 2}, mode="lockstep", sync_every=1)
    with cluster.join(model, torch.optim.AdamW(model.parameters()), "a") as run:
        model[0].weight._tensor += 0.25
        run.step(tokens=1)
    for weight in (cluster.published()["0.weight"], model[0].weight._tensor):
        torch.testing.assert_close(weight, expected + 0.5)
