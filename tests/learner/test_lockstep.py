"""Lockstep mode against DiLoCo loops that share no code with Farflung."""

import copy

import pytest
import torch
from torch import nn

from farflung.schema.messages import Abandoned
from support.cluster import AVERAGING, EXACT, Learner, assert_same, in_background, small_model, step_until, train_step
from support.waiting import wait_until

H, ROUNDS = 5, 4


def run_learner(cluster, name, model, optimizer, steps, step):
    with cluster.join(model, optimizer, name) as run:
        first = copy.deepcopy(model.state_dict())
        for number in range(steps):
            run.step(tokens=step(number))
    return first


def lockstep_learners(cluster, count, steps):
    models = [small_model(seed) for seed in range(count)]

    def learn(seed):
        optimizer = torch.optim.AdamW(models[seed].parameters(), lr=1e-2)
        step = lambda number: (train_step(models[seed], optimizer, seed, number), 16)[1]  # noqa: E731
        return run_learner(cluster, f"l{seed}", models[seed], optimizer, steps, step)

    return models, [future.result(120) for future in [in_background(learn, seed) for seed in range(count)]]


def diloco(initial, count, steps):
    outer = small_model()
    outer.load_state_dict(initial)
    outer_optimizer = torch.optim.SGD(outer.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    models = [copy.deepcopy(outer) for _ in range(count)]
    inner_optimizers = [torch.optim.AdamW(model.parameters(), lr=1e-2) for model in models]
    for step in range(steps):
        for seed, model in enumerate(models):
            train_step(model, inner_optimizers[seed], seed, step)
        if (step + 1) % H == 0:
            for name, shared in outer.named_parameters():
                shared.grad = sum(shared.data - model.get_parameter(name).data for model in models) / count
            outer_optimizer.step()
            for model in models:
                model.load_state_dict(outer.state_dict())
    return outer.state_dict()


def test_lockstep_is_diloco(s3_cluster):
    settings = {"mode": "lockstep", "sync_every": H, "fragments": 1, "merge": "mean", "start_learners": 3}
    s3_cluster.start(**EXACT, **settings, outer_lr=0.7, outer_momentum=0.9)
    models, firsts = lockstep_learners(s3_cluster, 3, H * ROUNDS)

    for first in firsts[1:]:  # three seeds started at once, and one model won
        assert_same(first, firsts[0])
    expected = diloco(firsts[0], 3, H * ROUNDS)
    assert_same(s3_cluster.published(), expected, atol=1e-5)
    for model in models:
        assert_same(model.state_dict(), s3_cluster.published())
    assert [[entry.steps for entry in commit.merged] for commit in s3_cluster.commits()] == [[H] * 3] * ROUNDS


def test_staggered_fragments_with_overlap_are_streaming_diloco(cluster):
    settings = {"mode": "lockstep", "sync_every": H, "fragments": 2, "overlap": 2, "merge": "mean", "start_learners": 2}
    cluster.start(**EXACT, **settings, outer_lr=0.7, outer_momentum=0.9)
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)) for _ in range(2)]
    seen = {}

    def learn(seed):
        optimizer = torch.optim.SGD(models[seed].parameters(), lr=1.0)
        with cluster.join(models[seed], optimizer, f"l{seed}") as run:
            start = [parameter.detach().clone() for parameter in models[seed].parameters()]
            for step in range(1, 13):
                for parameter in models[seed].parameters():
                    parameter.data -= 0.01 * (seed + 1)
                run.step(tokens=1)
                moved = [float((s - p.detach()).mean()) for s, p in zip(start, models[seed].parameters(), strict=True)]
                seen[seed, step] = moved

    for future in [in_background(learn, seed) for seed in range(2)]:
        future.result(120)
    # Fragment 0 goes at step 5 with a mean change of 0.075, and comes back at 7; fragment 1 at 7 and 9.
    first = 0.7 * 1.9 * 0.075
    assert seen[0, 6] == pytest.approx([0.06, 0.06], abs=1e-5)
    assert seen[0, 7] == pytest.approx([first, 0.07], abs=1e-5)
    assert seen[1, 9] == pytest.approx([first + 0.04, 0.7 * 1.9 * 0.105], abs=1e-5)
    second = 0.7 * (0.045 + 0.9 * (0.9 * 0.075 + 0.045))
    assert seen[0, 12][0] == pytest.approx(first + second, abs=1e-5)


@pytest.mark.parametrize("by", ["tokens", "admin weight"])
def test_weights_of_three_to_one(cluster, by):
    synchronizer = cluster.init(**AVERAGING, mode="lockstep", sync_every=2, weighting="tokens", start_learners=2).sync()

    def learn(name, value, weight):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        with cluster.join(model, None, name) as run:
            if by == "admin weight":
                cluster.operator.weight(name, weight)
                position = cluster.ledger.control().position
                wait_until(lambda: synchronizer.driver.control.position >= position, "the weight to apply")
            model.weight.data.fill_(value)
            for _ in range(2):
                run.step(tokens=weight if by == "tokens" else 1)
            return model.weight.item()

    futures = [in_background(learn, "a", 0.8, 3), in_background(learn, "b", 0.4, 1)]
    assert [future.result(120) for future in futures] == pytest.approx([0.7, 0.7])


def test_a_learner_joins_and_leaves_a_lockstep_run(cluster):
    cluster.start(mode="lockstep", sync_every=4, fragments=2, overlap=1)

    def learn(name, model, go_on):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        with cluster.join(model, optimizer, name) as run:
            while not run.finished and go_on(run):
                train_step(model, optimizer, len(name), run.steps)
                run.step(tokens=16)
        return run

    first = in_background(learn, "first", small_model(), lambda _: True)
    wait_until(lambda: cluster.version() >= 3, "rounds with one learner")
    in_background(learn, "second", small_model(1), lambda run: run.steps < 30).result(120)
    together = [commit for commit in cluster.commits() if len(commit.merged) == 2]
    assert len(together) >= 8
    assert [entry.steps for entry in together[4].merged] == [3, 3]
    version = cluster.version()
    wait_until(lambda: cluster.version() >= version + 3, "rounds after it left")
    cluster.operator.stop()
    assert first.result(120).stop_reason == "stopped"


def test_a_version_for_an_earlier_slot_ends_the_wait(cluster):
    """One synchronizer abandons slot 1, and its successor, knowing nothing of that, commits it."""
    cluster.init(**AVERAGING, mode="lockstep", sync_every=2, fragments=1)
    ahead = Learner(cluster, "ahead")
    stepping = in_background(step_until, [ahead], lambda: cluster.version() >= 3, "rounds")

    def waits_for_slot_two():
        cluster.channel.announce(Abandoned(fragment=0, base=0, call=1))
        return any(notice.call == 2 for _, progress in cluster.channel.learners() for notice in progress.notices)

    wait_until(waits_for_slot_two, "the second slot")
    behind = Learner(cluster, "behind")
    waiting = in_background(step_until, [behind], lambda: cluster.version() >= 1, "the first slot")
    wait_until(lambda: sum(len(progress.notices) for _, progress in cluster.channel.learners()) == 2, "both notices")
    cluster.sync()
    waiting.result(60)
    behind.run.abandon()
    stepping.result(60)
    assert [commit.slot for commit in cluster.commits()[:3]] == [1, 2, 3]
