"""The isotropic merge, from a learner's weights to the published ones. As a module, it is one rank under FSDP2."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import farflung
from cli.command import answer
from farflung.numerics import isotropic
from support.cluster import EXACT, Learner, assert_same, small_model, step_until
from support.servers import rank_variables

ONE_ROUND = EXACT | {"mode": "lockstep", "sync_every": 1, "merge": "isotropic", "outer_lr": 1, "outer_momentum": 0}
MATRICES = {"hidden": (1, 50, 40), "experts": (3, 20, 48), "convolution": (1, 24, 36)}


def build():
    shapes = {"hidden": (50, 40), "experts": (3, 20, 48), "convolution": (24, 4, 3, 3), "bias": (50,), "head": (30, 40)}
    model = nn.Module()
    model.tokens = nn.Embedding(30, 40, _weight=torch.zeros(30, 40))
    for name, shape in shapes.items():
        setattr(model, name, nn.Parameter(torch.zeros(shape)))
    return model


def moves():
    """In which a few rows are far longer than the others."""
    generator = torch.Generator().manual_seed(0)
    found = {name: torch.randn(one.shape, generator=generator) for name, one in build().named_parameters()}
    for move in found.values():
        move.view(-1, move.shape[-1])[::7] *= 8
    return found


def take_one_step(model, join):
    with join(model, None) as run, torch.no_grad():
        for move, parameter in zip(moves().values(), model.parameters(), strict=True):
            if isinstance(parameter, DTensor):
                move = distribute_tensor(move, parameter.device_mesh, parameter.placements)
            parameter += move.to(parameter.device)
        run.step(tokens=1)


def assert_evened_out(published, tolerance=1e-4):
    """Against the exact answer, from the singular value decomposition."""
    for name, move in moves().items():
        if name not in MATRICES:
            torch.testing.assert_close(published[name], move, rtol=0, atol=tolerance * float(move.abs().max()))
            continue
        for ours, raw in zip(published[name].view(MATRICES[name]), move.view(MATRICES[name]), strict=True):
            left, _, right = torch.linalg.svd(raw, full_matrices=False)
            exact = (left @ right).flatten()
            assert ours.norm() == pytest.approx(float(raw.norm()), rel=tolerance), name
            assert torch.cosine_similarity(ours.flatten(), exact, 0) > 0.95, name
            assert torch.cosine_similarity(raw.flatten(), exact, 0) < 0.91, name


def alone(cluster, model):
    take_one_step(model, lambda *given: cluster.join(*given, "a"))
    return cluster.published()


@pytest.mark.parametrize("fragments", [1, 3])
def test_hidden_matrices_are_evened_out_one_by_one_and_nothing_else_is(cluster, fragments):
    assert_evened_out(alone(cluster.start(**ONE_ROUND, fragments=fragments), build()))


def test_a_matrix_that_is_larger_than_a_fragment_is_evened_out_in_strips_of_whole_rows(cluster):
    model, move = nn.Linear(40, 120, bias=False), torch.randn(120, 40) * torch.logspace(0, -1, 40)
    with cluster.start(**ONE_ROUND, fragments=2).join(model, None, "a") as run:
        start = model.weight.detach().clone()
        model.weight.data += move
        run.step(tokens=1)
    values = torch.linalg.svdvals(cluster.published()["weight"] - start)
    assert values.max() < 2.5 * values.min() and values.norm() == pytest.approx(float(move.norm()), rel=1e-4)


def test_sharded_ranks_even_out_whole_matrices(cluster):
    cluster.start(**ONE_ROUND | {"upload_codec": "int8"}, fragments=3)
    cluster.finish(*[cluster.spawn("ranks", "-m", "learner.test_isotropic", **own) for own in rank_variables(3)])
    assert_evened_out(cluster.published(), tolerance=0.02)


def test_other_merges_leave_the_matrices_alone(cluster):
    assert_same(alone(cluster.start(**ONE_ROUND | {"merge": "rda"}), build()), moves())


def test_a_learner_whose_optimizer_evens_out_its_own_steps_does_not_do_so_again(cluster):
    class NorMuon(torch.optim.SGD):
        pass

    cluster.start(**ONE_ROUND)
    take_one_step(build(), lambda model, _: cluster.join(model, NorMuon(model.parameters()), "a"))
    assert_same(cluster.published(), moves())


def deep_model():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))


@pytest.mark.parametrize(("model", "rate"), [(deep_model, 0.8), (small_model, 0.6)])
def test_the_outer_rate_is_raised_only_for_work_that_was_evened_out(cluster, model, rate):
    cluster.start(sync_every=20, fragments=3, outer_schedule="fixed")
    step_until([Learner(cluster, "a", model())], lambda: cluster.version() >= 2, "rounds")
    ordinary = [commit for commit in cluster.commits() if commit.merged and commit.merged[0].steps <= 80]
    assert {round(commit.outer_step.outer_lr, 6) for commit in ordinary} == {rate}


def test_a_run_verifies_with_other_instructions_and_another_number_of_threads(cluster, monkeypatch):
    evened, even_out = [], isotropic.even_out
    monkeypatch.setattr(isotropic, "even_out", lambda matrix: evened.append(even_out(matrix)))
    cluster.start(sync_every=4, fragments=2)
    step_until([Learner(cluster, name, deep_model()) for name in "ab"], lambda: cluster.version() >= 6, "rounds")
    cluster.stop_synchronizers()
    elsewhere = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "3"}
    report = answer("verify", "--store", cluster.store, env=os.environ | elsewhere | {"MKL_NUM_THREADS": "3"})
    assert evened and report["problems"] == [] and report["replayed"] >= 12


if __name__ == "__main__":
    dist.init_process_group("gloo")
    take_one_step(fully_shard(build()), farflung.join)
    dist.destroy_process_group()
