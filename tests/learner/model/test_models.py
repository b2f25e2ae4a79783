"""Wrappers, precisions, optimizers and schedules."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import farflung
from farflung.schema.errors import ModelMismatchError, UsageError
from support.cluster import AVERAGING, Learner, assert_same, batch, in_background, small_model, step_until

LOCKSTEP = {"mode": "lockstep", "fragments": 1}


def finish(cluster, learners):
    cluster.operator.stop()
    for leaving in [in_background(learner.run.leave) for learner in learners]:
        leaving.result(120)


def test_wrappers_and_precisions_share_a_run(cluster):
    cluster.start(sync_every=3, fragments=2, grace=30)
    models = {
        name: small_model(seed) for seed, name in enumerate(("plain", "compiled", "checkpointed", "bf16", "fp16"))
    }
    wrapped = models | {
        "compiled": torch.compile(models["compiled"], backend="aot_eager"),
        "checkpointed": nn.Sequential(*map(checkpoint_wrapper, models["checkpointed"])),
        "bf16": models["bf16"].bfloat16(),
        "fp16": models["fp16"].half(),
    }
    learners = [Learner(cluster, name, m, torch.optim.SGD(m.parameters(), lr=0.1)) for name, m in wrapped.items()]
    step_until(learners, lambda: cluster.version() >= 2 and cluster.just_merged() == set(models), "all in a round")
    finish(cluster, learners)
    for model in models.values():
        assert_same(model.state_dict(), cluster.published())


def test_small_outer_steps_add_up_beside_an_idle_bf16_learner(cluster):
    cluster.start(**LOCKSTEP, sync_every=1, merge="mean", outer_lr=2, outer_momentum=0, start_learners=2, save_every=0)

    def learn(name, dtype, change):
        model = nn.Linear(1, 1, bias=False, dtype=dtype)
        nn.init.ones_(model.weight)
        with cluster.join(model, None, name) as run:
            for _ in range(100):
                model.weight.data += change
                run.step(tokens=1)
        return model.weight.item()

    futures = [in_background(learn, "fp32", torch.float32, 1e-4), in_background(learn, "bf16", torch.bfloat16, 0)]
    assert [future.result(240) for future in futures] == [pytest.approx(1.01, abs=1e-4), 1 + 2**-7]
    idle = [entry.norm for commit in cluster.commits() for entry in commit.merged if entry.learner == "bf16"]
    assert idle == [0.0] * 100


def test_accumulation_gives_the_same_steps_and_weights(make_cluster, redis_url, tmp_path):
    results = []
    for parts in (1, 4):
        cluster = make_cluster(tmp_path / f"run-{parts}", redis_url).start(**AVERAGING, **LOCKSTEP, sync_every=3)
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with cluster.join(model, optimizer, "a") as run:
            for step in range(6):
                for inputs, targets in zip(*(part.chunk(parts) for part in batch(0, step, rows=8)), strict=True):
                    (nn.functional.mse_loss(model(inputs), targets) / parts).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.step(tokens=8)
        results.append(([(c.merged[0].steps, c.merged[0].tokens) for c in cluster.commits()], cluster.published()))
    assert results[0][0] == results[1][0] == [(3, 24)] * 2
    assert_same(results[0][1], results[1][1], atol=1e-6)


def test_steps_that_the_gradient_scaler_skips_hang_nothing(cluster):
    cluster.start(**LOCKSTEP, sync_every=2)
    model, scaler = small_model(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    with cluster.join(model, optimizer, "a") as run:
        for step in range(6):
            loss = model(batch(0, step)[0]).square().mean() * (math.inf if step < 3 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.step(tokens=16, loss=loss)
    merged = [commit.merged[0] for commit in cluster.commits()]
    assert all(entry.norm > 0 for entry in merged) and sum(entry.tokens for entry in merged) == 3 * 16


class MasterSGD(torch.optim.Optimizer):
    """Steps fp32 copies of the weights, which it keeps under a name that says nothing."""

    def __init__(self, parameters, eager):
        super().__init__(parameters, {})
        for parameter in self.param_groups[0]["params"] if eager else ():
            self.state[parameter]["w"] = parameter.detach().float().clone()

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("w", parameter.float().clone())
            parameter.copy_(master.sub_(0.125))


@pytest.mark.parametrize("eager", [False, True])
def test_master_weights_do_not_undo_an_adoption(cluster, eager):
    cluster.start(**AVERAGING | {"outer_lr": 2}, **LOCKSTEP, sync_every=2)
    for name, start, expected in (("a", 4.0, [3.875, 3.5, 3.375, 3.0]), ("a", 9.0, [2.875, 2.5, 2.375, 2.0])):
        model, seen = nn.Linear(2, 1, bias=False, dtype=torch.bfloat16), []
        nn.init.constant_(model.weight, start)
        optimizer = MasterSGD(model.parameters(), eager)
        with cluster.join(model, optimizer, name) as run:  # the second time, with masters from a save
            for _ in range(4):
                optimizer.step()
                run.step(tokens=1)
                seen.append(model.weight[0, 0].item())
        assert seen == expected


def test_master_weights_out_of_reach_are_refused(cluster):
    model = small_model().bfloat16()
    copies = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    with pytest.raises(ModelMismatchError, match="not a parameter of the model"):
        cluster.init().join(model, torch.optim.AdamW(copies), "a")
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.fp32_groups = [copies]
    with pytest.raises(ModelMismatchError, match="keeps master weights in 'fp32_groups'"):
        cluster.join(model, optimizer, "a")


def test_muon_with_adamw(cluster):
    cluster.start(sync_every=1000)

    def join():
        model = small_model()
        optimizers = [
            torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], lr=0.02),
            torch.optim.AdamW([p for p in model.parameters() if p.dim() < 2]),
        ]
        return model, optimizers, cluster.join(model, optimizers, "a")

    def states(optimizers):
        found = [state for optimizer in optimizers for state in optimizer.state.values()]
        return {(number, key): value for number, state in enumerate(found) for key, value in state.items()}

    model, optimizers, run = join()
    with run:
        model(batch(0, 0)[0]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        run.step(tokens=16)
    assert cluster.version() == 1 and len(states(optimizers)) == 2 + 2 * 3
    assert_same(states(join()[1]), states(optimizers))


@pytest.mark.parametrize("merge", ["mean", "rda"])
def test_experts_that_got_no_tokens(cluster, merge):
    cluster.start(**AVERAGING | {"merge": merge}, **LOCKSTEP, sync_every=2, start_learners=2)

    def learn(own):
        experts = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(4))
        optimizer = torch.optim.SGD(experts.parameters(), lr=0.5)
        with cluster.join(experts, optimizer, f"l{own}") as run:
            before = [expert.weight.detach().clone() for expert in experts]
            for _ in range(2):
                (experts[own].weight.sum() + experts[2].weight.sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.step(tokens=1)
        return [float((old - expert.weight.detach()).mean()) for old, expert in zip(before, experts, strict=True)]

    for future in [in_background(learn, own) for own in range(2)]:
        moved = future.result(120)
        assert moved[:3] == pytest.approx([0.5, 0.5, 1.0]) and moved[3] == 0


@pytest.mark.parametrize("built", ["before join", "after join"])
def test_a_learner_that_joins_halfway_starts_at_the_halfway_rate(cluster, built):
    def cosine(progress):
        return (1 + math.cos(math.pi * progress)) / 2

    cluster.start(sync_every=1000, total_tokens=16 * 20)
    first = Learner(cluster, "first")
    for _ in range(10):
        first.step()
    first.run.leave()
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    if built == "before join":
        farflung.ProgressLR(optimizer, cosine)
    second = Learner(cluster, "second", model, optimizer)
    if built == "after join":
        farflung.ProgressLR(optimizer, cosine)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05)
    second.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * cosine(0.55))


def test_a_schedule_needs_an_end_by_the_first_step(cluster):
    """Until then, `run.loader` may still give it one."""
    before = Learner(cluster.init(), "a")
    farflung.ProgressLR(before.optimizer, lambda progress: 1 - progress)
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters())
    farflung.ProgressLR(optimizer, lambda progress: 1 - progress)
    for learner in (before, Learner(cluster, "b", model, optimizer)):
        with pytest.raises(UsageError, match="total_tokens"):
            learner.step()
