"""Every kind of tensor that a model can hold."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import farflung
from farflung.ledger.export import export
from farflung.schema.errors import ModelMismatchError
from support.cluster import AVERAGING, Learner, assert_same, small_model, step_until


def exported(cluster):
    export(cluster.ledger, cluster.folder / "model.safetensors")
    return load_file(cluster.folder / "model.safetensors")


def test_batch_norm_statistics_reach_the_export(cluster):
    cluster.start(sync_every=3, fragments=2, outer_lr=1.5, outer_momentum=0.9)

    def build():
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16, momentum=0.9), nn.Linear(16, 4))
        model[0].weight.data *= 1e-3  # the variance falls from 1 to nearly 0, which momentum would overshoot
        return model

    models = [build(), build()]
    learners = [Learner(cluster, f"l{n}", m, torch.optim.SGD(m.parameters(), lr=1e-6)) for n, m in enumerate(models)]
    step_until(learners, lambda: cluster.version() >= 4, "rounds")
    state = exported(cluster)
    assert state["1.running_var"].min() > 0 and state["1.running_var"].max() < 0.01
    assert state["1.num_batches_tracked"] >= 4
    build().load_state_dict(state)


def test_tied_weights_travel_once_and_stay_tied(cluster):
    cluster.start(sync_every=1000, fragments=1, **AVERAGING)
    model = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 256, bias=False))
    model[1].weight = model[0].weight
    with cluster.join(model, None, "a") as run:
        model[0].weight.data.normal_()
        run.step(tokens=1)
    assert model[1].weight is model[0].weight
    assert cluster.commits()[0].merged[0].ref.size < 1.1 * 4 * 256 * 64
    assert_same(exported(cluster), model.state_dict())


def test_the_bytes_follow_the_trainable_share(cluster):
    cluster.start(sync_every=1000)
    model = nn.Sequential(nn.Linear(1000, 990, bias=False).requires_grad_(False), nn.Linear(1000, 10, bias=False))
    with cluster.join(model, None, "a") as run:
        model[1].weight.data.normal_()
        run.step(tokens=1)
    (commit,) = cluster.commits()
    assert commit.merged[0].ref.size + commit.update.size < 10_000 * 1.05
    assert_same(exported(cluster), model.state_dict())


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.randn(()))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.strided = nn.Parameter(torch.randn(50, 70).t())
        self.channels_last = nn.Parameter(torch.randn(9, 5, 3, 3).to(memory_format=torch.channels_last))
        self.complex = nn.Parameter(torch.randn(40, dtype=torch.complex64))
        self.frozen_integers = nn.Parameter(torch.arange(10, dtype=torch.uint8), requires_grad=False)
        self.register_buffer("flags", torch.zeros(5, dtype=torch.bool))
        self.register_buffer("large", torch.tensor([2**62 + 1, -(2**53) - 1]))
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
        self.register_buffer("precise", torch.tensor(1 + 1e-12, dtype=torch.float64))
        self.register_buffer("nothing", torch.empty(0, dtype=torch.int32))
        self.register_buffer("cache", torch.randn(3), persistent=False)


def test_odd_tensors_survive(cluster):
    cluster.start(**AVERAGING, sync_every=1000, fragments=5)
    model = Oddities()
    with cluster.join(model, None, "a") as run:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter)
        model.flags[2] = True
        model.large = model.large + 2  # replaced, not changed in place
        trained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        run.step(tokens=1)
    assert cluster.version() == 1
    assert_same(model.state_dict(), trained, atol=1e-6)
    assert model.precise.item() == 1 + 1e-12 and not model.strided.is_contiguous()
    loaded, joined = Oddities(), Oddities()
    farflung.load(loaded, store=cluster.store)
    cluster.join(joined, None, "b")
    for other in (loaded, joined):
        assert_same(other.state_dict(), model.state_dict())
        assert not torch.equal(other.cache, model.cache)


def with_frozen_base(seed=0):
    model = small_model(seed)
    model[0].requires_grad_(False)
    return model


def one_value_changed():
    model = with_frozen_base()
    model[0].weight.data[17, 3] += 1e-6
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Sequential(*with_frozen_base()[:2], nn.Linear(32, 5)), r"'2.weight' has shape \[5, 32\] here"),
        (lambda: nn.Sequential(*with_frozen_base()[::2]), "the run has a tensor '2.weight' that this model lacks"),
        (small_model, "'0.weight' is trainable here and frozen in the run"),
        (lambda: with_frozen_base(1), "frozen tensor '0.weight' has other values"),
        (lambda: with_frozen_base(1).bfloat16(), "frozen tensor '0.weight' has other values"),
        (one_value_changed, "frozen tensor '0.weight' has other values"),
        (lambda: with_frozen_base().to("meta"), "'0.weight' has no values yet"),
    ],
)
def test_another_model_is_refused_and_the_run_goes_on(cluster, build, message):
    cluster.start(sync_every=2)
    model = with_frozen_base()
    learner = Learner(cluster, "a", model, torch.optim.AdamW(model[2].parameters()))
    with pytest.raises(ModelMismatchError, match=message):
        cluster.join(build(), None, "a")
    step_until([learner], lambda: cluster.version() >= 2, "rounds")
    assert cluster.learner("a").incarnation == 1


def test_a_frozen_base_is_recognised_in_another_precision(cluster):
    cluster.init()
    first, second = with_frozen_base(), with_frozen_base().bfloat16()
    second[2].weight.data.zero_()
    for name, model in (("a", first), ("b", second)):
        cluster.join(model, None, name)
    assert_same(second.state_dict(), first.state_dict())


def test_load_refuses_another_model_and_leaves_it_alone(cluster):
    Learner(cluster.init(), "a")
    other = nn.Sequential(*small_model(3)[:2], nn.Linear(32, 5))
    with pytest.raises(ModelMismatchError, match=r"'2\.weight' has shape"):
        farflung.load(other, store=cluster.store)
    assert torch.equal(other[0].weight, small_model(3)[0].weight)


def test_weights_that_are_not_finite_cannot_start_a_run(cluster):
    model = small_model()
    model[2].bias.data[0] = torch.nan
    with pytest.raises(ModelMismatchError, match=r"'2\.bias' is not finite"):
        cluster.init().join(model, None, "a")
    assert cluster.ledger.genesis() is None


@pytest.mark.parametrize(("mark", "message"), [("tensor_model_parallel", "Megatron"), ("_st_info", "under DDP")])
def test_shards_that_do_not_say_where_they_belong_are_refused(cluster, mark, message):
    model = small_model()
    setattr(model[2].weight, mark, True)
    with pytest.raises(ModelMismatchError, match=rf"'2\.weight' .*{message}"):
        cluster.init().join(model, None, "a")


def test_one_rank_may_hold_several_stages_but_no_name_twice(cluster):
    whole = small_model()
    cluster.init().join([whole[:2], whole[2:]], None, "a")
    assert_same(cluster.published(), whole.state_dict())
    with pytest.raises(ModelMismatchError, match=r"two stages have a tensor '0\.weight'"):
        cluster.join([whole[:2], nn.Sequential(whole[2])], None, "b")
