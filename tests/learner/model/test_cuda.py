"""These need a GPU, or the stand-in for one with which test_devices.py runs them. As a module, it is one rank."""

import gc
import logging
import os
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn

import farflung
from farflung.learner.coding.choice import choose_coders
from farflung.learner.coding.host import HostBuffer
from farflung.learner.model.replica import Replica
from farflung.learner.model.sharding.local_shard import as_stretch
from farflung.learner.ranks.group import RankGroup
from farflung.learner.ranks.messages import Handle
from farflung.ledger.verify import verify
from farflung.ledger.versions import values_at
from farflung.numerics import deltas, isotropic
from farflung.numerics.codecs import CODECS
from farflung.numerics.memory import zeros
from farflung.numerics.values import FragmentShape
from farflung.protocol.learner import actions as a
from farflung.schema.errors import UsageError
from farflung.schema.layout import plan_layout
from farflung.schema.settings import Settings
from learner.test_isotropic import ONE_ROUND, alone, assert_evened_out, build, moves
from support import stand_in_gpu
from support.cluster import AVERAGING, assert_same
from support.servers import rank_variables
from support.waiting import wait_until

STAND_IN = bool(os.environ.get("STAND_IN_GPU"))
if STAND_IN:
    stand_in_gpu.install()
HAS_GPU = STAND_IN or torch.cuda.is_available()
GPU = torch.device("cuda", max(0, torch.cuda.device_count() - 1))
"""Not the current one, if there are several."""

pytestmark = [pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device"), pytest.mark.usefixtures("device_kernels")]
only_stand_in = pytest.mark.skipif(not STAND_IN, reason="needs the stand-in's counts")


@pytest.fixture(autouse=True)
def _nothing_was_refused(caplog):
    caplog.set_level(logging.INFO, "farflung")
    yield
    faults, stand_in_gpu.faults[:] = list(stand_in_gpu.faults), []
    assert not faults


@pytest.fixture(params=["cpu", "gpu"])
def coding(request, monkeypatch, caplog):
    monkeypatch.setenv("FARFLUNG_CODING", request.param)
    yield request.param
    said = [record.getMessage() for record in caplog.get_records("call")]
    assert any("codes on its GPU" in line for line in said) == (request.param == "gpu"), said


def layers(device=GPU, dtype=torch.float32, width=90):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(3)), nn.BatchNorm1d(width)).to(device, dtype)


@torch.no_grad()
def move(model, step):
    """Elementwise, so that every device gets the same bits."""
    generator = torch.Generator().manual_seed(step)
    for tensor in (*model.parameters(), model[-1].running_mean):
        change = (torch.randn(tensor.shape, generator=generator) / 50).to(tensor.dtype)
        tensor += change.to(tensor.device, non_blocking=True)


def on_host(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@contextmanager
def host_must_not_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def contributions_and_weights(device, dtype, codec, folds):
    """Three rounds of one fragment, driven by hand through the coder that `join` would choose."""

    def handle(value=None):
        made = Handle(0)
        made.local = value
        return made

    model = layers(device, dtype)
    replica = Replica(RankGroup(), model, None)
    replica.use_layout(plan_layout(replica.shard_map.specs, 1))
    coder, _ = choose_coders(replica, Settings(upload_codec=codec, download_codec=codec, merge="rda"))
    shape, buffer, generator = replica.shapes[0], HostBuffer(zeros(replica.largest_share)), torch.Generator()
    published, feedback, payloads = handle(shape.within(torch.zeros(shape.room))), handle(), []
    for _, span in replica.layout.fragments[0].spans():
        published.local.parameters[span].normal_(generator=generator)
    in_use = published.local.parameters != 0
    with torch.no_grad():
        coder.adopt(a.Adopt(0, published, 0.0, ""), None)
        for number in range(3):
            move(model, number)
            coder.capture(capture := a.Capture(0, 0, published, feedback, codec, None, None, None, ""), buffer)
            replica.staging.wait()
            payload, error = map(handle, coder.encode(capture, buffer, True))
            payloads.append(payload.local)
            move(model, 10 + number)
            drift = []
            for _ in range(1 + 4 * number):  # the last is longer than the buffer
                update = handle(deltas.encode(torch.randn(shape.numel, generator=generator) * in_use / 70, codec))
                coder.apply(applying := a.Apply(0, update, published, tuple(drift), 0))
                drift = [handle(coder.fold(applying))] if folds and drift else [*drift, update]
            sent = (payload, feedback, error) if number != 1 else None
            coder.prepare(carry := a.Prepare(0, published, tuple(drift), sent, 0.5, None), buffer)
            coder.adopt(a.Adopt(0, published, 0.5, "", carry, True), buffer)
            replica.staging.wait()
            feedback = error
    replica.staging.close()
    return payloads, on_host(model)


@pytest.mark.parametrize(
    ("dtype", "codec", "folds"),
    [(torch.float32, "dz2.2", False), (torch.bfloat16, "dz0.9", False), (torch.float16, "int8", True)],
)
def test_a_gpu_sends_and_carries_to_the_bits_of_the_cpu(coding, dtype, codec, folds):
    (ours, our_model), (theirs, their_model) = (
        contributions_and_weights(on, dtype, codec, folds) for on in (GPU, "cpu")
    )
    assert ours == theirs and len(set(ours)) == 3
    assert_same(our_model, their_model)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)


def train(model, optimizer, run):
    generator = torch.Generator().manual_seed(run.steps)
    for parameter in model.parameters():
        gradient = torch.randn(parameter.shape, generator=generator)
        parameter.grad = gradient.to(parameter.device, non_blocking=True)
    optimizer.step()
    run.step(tokens=16, loss=gradient.sum().to(parameter.device, non_blocking=True))


def test_rounds_and_saves_never_make_the_host_wait_and_a_restart_finds_them(cluster, coding):
    cluster.start(sync_every=4, fragments=2, save_precision="exact")
    model = layers(width=300)
    run = cluster.join(model, optimizer := adam(model), "a")
    train(model, optimizer, run)

    def step():
        with host_must_not_wait():
            train(model, optimizer, run)
        saves = cluster.ledger.store.entries("saves/")
        return cluster.version() >= 4 and any(entry.key.endswith(".optimizer") for entry in saves)

    wait_until(step, "rounds, and a save")
    run.leave()
    assert_same(on_host(model), cluster.published())
    assert cluster.status().tokens == 16 * run.steps and not verify(cluster.ledger).problems
    cluster.join(again := layers(width=300), restored := adam(again), "a")
    for ours, theirs in zip(optimizer.state.values(), restored.state.values(), strict=True):
        assert theirs["exp_avg"].device == GPU and torch.equal(ours["exp_avg_sq"], theirs["exp_avg_sq"])


@only_stand_in
def test_only_codes_cross_and_the_memory_is_taken_at_the_join(cluster, coding):
    cluster.start(sync_every=8, fragments=4, merge="rda", save_every=0)
    model = layers(width=300)
    run, parameters = cluster.join(model, None, "a"), sum(one.numel() for one in model.parameters())
    stand_in_gpu.crossed.clear()
    torch.cuda.reset_peak_memory_stats()
    taken = torch.cuda.memory_allocated()

    def step():
        for parameter in model.parameters():
            parameter.detach().mul_(1.001)
        run.step(tokens=1)
        return cluster.version() >= 3

    wait_until(step, "rounds")
    most_rounds = max(head.version for head in cluster.ledger.heads()) + 1
    bytes_a_round = stand_in_gpu.crossed["out"] / parameters / most_rounds
    assert bytes_a_round < 0.6 if coding == "gpu" else bytes_a_round > 2
    assert torch.cuda.max_memory_allocated() - taken < parameters  # at most the feedback of more rounds in flight


@only_stand_in
def test_a_gpu_that_is_short_of_memory_leaves_the_coding_to_the_cpu(cluster, monkeypatch, caplog):
    model, state = layers(width=300), stand_in_gpu.state
    gc.collect()
    monkeypatch.setattr(state, "free_bytes", state.allocated + 12_000_000)
    cluster.start(fragments=4).join(model, adam(model), "a")
    assert "can hardly spare" in caplog.text and "codes on its GPU" not in caplog.text


def test_kernels_that_give_other_bits_are_not_used(cluster, device_kernels, monkeypatch, caplog):
    monkeypatch.setattr(device_kernels, "encode", lambda values, codec, coded: None)
    cluster.start().join(layers(), None, "a")
    assert "codes are not the CPU's" in caplog.text and "codes on its GPU" not in caplog.text


def test_a_wrong_choice_of_coding_is_named(cluster, monkeypatch):
    monkeypatch.setenv("FARFLUNG_CODING", "cuda")
    with pytest.raises(UsageError, match="auto, cpu or gpu"):
        cluster.start().join(layers(), None, "a")


def test_exact_codecs_cross_through_one_buffer(cluster):
    cluster.start(**AVERAGING, mode="lockstep", sync_every=4, fragments=2, save_every=0)
    model = layers(width=512)
    torch.cuda.reset_peak_memory_stats(GPU)
    before = torch.cuda.memory_allocated(GPU)
    with cluster.join(model, None, "a") as run:
        start = model[0].weight.detach().cpu()
        for _ in range(12):
            for parameter in model.parameters():
                parameter.detach().add_(0.01)
            run.step(tokens=1)
    largest = max(fragment.numel for fragment in cluster.ledger.genesis().layout.fragments)
    assert torch.cuda.max_memory_allocated(GPU) - before <= 4 * largest + (1 << 20)
    assert_same(on_host(model), cluster.published())
    torch.testing.assert_close(model[0].weight.detach().cpu(), start + 0.12)


def test_a_step_with_nothing_due_forces_no_sync(cluster):
    cluster.start(sync_every=10**6)
    run, tokens, loss = cluster.join(layers(), None, "a"), torch.tensor(8).to(GPU), torch.tensor(1.5).to(GPU)
    with host_must_not_wait():
        for _ in range(100):
            run.step(tokens=tokens, loss=loss)
    run.leave()
    wait_until(lambda: cluster.status().tokens == 800, "every token to be counted")


@pytest.mark.parametrize("name", CODECS)
def test_a_gpu_decodes_to_the_same_bits(name):
    codec, values = CODECS[name], torch.randn(1 << 14).to(GPU)
    planes = codec.encode(values, torch.empty_like(values))
    decoded = []
    for device in ("cpu", GPU):
        rows, scales = codec.expand(planes, torch.empty(1 << 14, device=device))
        decoded.append((rows if scales is None else rows * scales).cpu())
    assert torch.equal(*decoded)


@pytest.mark.skipif(STAND_IN, reason="the stand-in has no graphs")
def test_a_graph_is_captured_while_a_fragment_is_on_its_way(cluster, coding):
    cluster.start(sync_every=2, fragments=4)
    model, inputs = layers("cuda", width=512), torch.ones(1 << 20).cuda()
    with cluster.join(model, None, "a") as run:

        def step():
            move(model, run.steps)
            run.step(tokens=1)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                doubled = inputs * 2
            graph.replay()
            assert doubled[0].item() == 2
            return cluster.version() >= 3

        wait_until(step, "rounds")


def test_matrices_are_evened_out_on_the_device_while_the_script_waits(cluster):
    assert_evened_out(alone(cluster.start(**ONE_ROUND, fragments=3), build().to(GPU)))


def test_matrices_are_evened_out_between_two_codecs(cluster, coding, monkeypatch):
    monkeypatch.setattr("farflung.protocol.learner.isotropy.LONG_ROUND", 10**9)  # these steps take no time
    codecs = {"upload_codec": "int8", "download_codec": "int8", "outer_schedule": "fixed"}
    cluster.start(**ONE_ROUND | codecs | {"mode": "decoupled", "sync_every": 4}, fragments=1)
    model = build().to(GPU)
    run = cluster.join(model, None, "a")
    for change, parameter in zip(moves().values(), model.parameters(), strict=True):
        parameter.detach().add_(change.to(GPU))
    wait_until(lambda: run.step(tokens=1) or cluster.version() >= 1, "a round")
    assert_evened_out(first_version(cluster), tolerance=0.03)


def first_version(cluster):

    layout = cluster.ledger.genesis().layout
    flat = values_at(cluster.ledger, cluster.ledger.commit(0, 1), FragmentShape(layout, 0)).parameters
    specs = ((layout.tensors[piece.tensor], span) for piece, span in layout.fragments[0].spans())
    return {spec.name: flat[span].view(spec.shape) for spec, span in specs}


def test_a_full_device_costs_the_evening_out_and_not_the_work(cluster, monkeypatch, caplog):
    def full(matrix, dtype):
        matrix.zero_()
        raise torch.OutOfMemoryError

    monkeypatch.setattr(isotropic, "even_out", full)
    assert_same(alone(cluster.start(**ONE_ROUND), build().to(GPU)), moves())
    assert sum("the GPU lacks" in message for message in caplog.messages) == 1


def test_a_learner_that_leaves_with_work_waiting_for_its_device_loses_none(cluster, coding):
    model = layers()
    run = cluster.start(sync_every=4, fragments=1).join(model, None, "a")
    waiting = run._participant._rank._exchange._isotropic._waiting
    wait_until(lambda: waiting or move(model, run.steps) or run.step(tokens=16), "a fragment to wait for a step")
    run.leave()
    cluster.wait(lambda: cluster.status().tokens == 16 * run.steps, "all its work to merge")


@pytest.mark.skipif(not STAND_IN and torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_ranks_in_a_group_without_a_named_backend_exchange_on_their_own_devices(cluster):
    cluster.start(sync_every=4, fragments=3)
    ranks = [cluster.spawn("ranks", "-m", "learner.model.test_cuda", **own) for own in rank_variables(2)]
    cluster.finish(*ranks)
    assert cluster.log("ranks").count("codes on its GPU") == 2 and not verify(cluster.ledger).problems
    assert any(entry.key.endswith(".optimizer") for entry in cluster.ledger.store.entries("saves/"))


def one_rank():
    """One layer is replicated, and one is cut in mid-block, as flat sharding does."""
    logging.basicConfig(level=logging.INFO)
    stand_in_gpu.init_process_group() if STAND_IN else dist.init_process_group()
    rank, device = dist.get_rank(), torch.device("cuda", dist.get_rank())
    if STAND_IN:
        from farflung.numerics import device_kernels

        device_kernels.TILE = 1 << 15
    model, (start, stop) = layers(device), [(0, 1000), (1000, 2700)][rank]
    model.cut = as_stretch(nn.Parameter(torch.ones(stop - start).to(device)), (30, 90), start)
    optimizer = torch.optim.AdamW(model[:3].parameters(), foreach=False)
    with farflung.join(model, optimizer) as run:
        for _ in range(16):
            model.cut.detach().add_(0.01)
            train(model[:3], optimizer, run)
    whole = layers("cpu")
    whole.cut = nn.Parameter(torch.zeros(30, 90))
    farflung.load(whole)
    assert_same(on_host(model), whole.state_dict() | {"cut": whole.cut.detach().view(-1)[start:stop]})
    assert whole.cut.min() > 1.03
    dist.destroy_process_group()
    sys.exit("; ".join(stand_in_gpu.faults) or None)


if __name__ == "__main__":
    one_rank()
