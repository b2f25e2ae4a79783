"""The fragment counts and the pace of 8B and 70B, on virtual time and with small values."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from farflung.ledger import automatic_checkpoints
from farflung.ledger.verify import verify
from farflung.protocol.learner.patience import LEAST_WAIT_S
from farflung.schema.errors import AccessError
from farflung.schema.keys import PAYLOAD_KINDS
from farflung.schema.settings import Settings
from farflung.transport.runtime import Timing
from farflung_services.preflight.job import Job
from farflung_services.preflight.plan import make_plan
from farflung_services.simulator.harness.links import Link
from farflung_services.simulator.harness.programs import Learner, SynchronizerProgram, tiny_model
from farflung_services.simulator.harness.world import World

pytestmark = pytest.mark.slow
STEADY = {"sync_every": 24, "warm_up_rounds": 0}


def noisy(model, seed, optimizer=None, **options):
    generator = torch.Generator().manual_seed(seed)

    @torch.no_grad()
    def train():
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
            if optimizer is None:
                parameter.add_(parameter.grad, alpha=1e-3)
        optimizer and optimizer.step()

    return Learner(model, optimizer, train, **options)


def unhurried(step_s):
    return Timing(
        tick_s=step_s / 2, renew_s=step_s / 3, poll_s=4 * step_s, listen_s=step_s, longest_beat_s=step_s, post_s=step_s
    )


def oldest(world):
    return min((head.version for head in world.ledger.heads()), default=0)


@pytest.mark.parametrize("fragments", [30, 263])
def test_every_fragment_keeps_its_interval_and_every_token_merges(fragments):
    settings = Settings(**STEADY, fragments=fragments, start_learners=2, total_tokens=2 * 56, merge="rda")
    with World(settings, timing=unhurried(1.0)) as world:
        learners = [noisy(tiny_model(fragments), seed) for seed in range(2)]
        world.start("sync", SynchronizerProgram())
        for name, learner in zip("ab", learners, strict=True):
            world.start(name, learner, Link(latency_s=0.001))
        assert world.run_until(lambda: all(learner.left for learner in learners), 200, 1.0)
        trained = sum(learner.trained_tokens for learner in learners)
        assert {head.work.tokens for head in world.ledger.heads()} == {trained} and trained < 2 * 64
        assert max(entry.steps for commit in world.commits() if commit.version > 1 for entry in commit.merged) <= 24 + 4


def stored_bytes(world):
    return sum(len(data) for key, (_, data) in world.bucket.items() if key.startswith((*PAYLOAD_KINDS, "initial")))


def test_with_a_checkpoint_every_nine_rounds_as_at_70b_the_bucket_holds_what_the_plan_says(monkeypatch):
    job, values = Job(70 * 10**9, 17, 3, 10_000, ranks=64, nodes=8, synchronizers=4, sync_cores=32), 1 << 15
    planned = make_plan(job, Settings(save_every=0))
    assert planned.interval_s == 408 and make_plan(job, Settings()).bucket_bytes < 10e12
    monkeypatch.setattr(automatic_checkpoints, "AUTO_S", 8 * 3600 / 408)
    monkeypatch.setattr(automatic_checkpoints, "_FIRST_LOOK_S", 1)
    settings = Settings(sync_every=8, warm_up_rounds=0, fragments=1, save_every=0)
    with World(settings, timing=replace(unhurried(1.0), poll_s=1.0)) as world:
        world.start("sync", SynchronizerProgram())
        for seed, name in enumerate("abc"):
            world.start(name, noisy(nn.ParameterList([torch.ones(values)]), seed))
        most = 0
        while oldest(world) < 120:
            world.run(4)
            most = max(most, stored_bytes(world))
        assert 0.8 < most / values / (planned.bucket_bytes / job.parameters) < 1.05
        assert len(world.ledger.control().checkpoints) == 8 and not verify(world.ledger).problems


def downloads_of(link):
    sizes = []
    link.after.append(lambda request: request.operation == "read" and sizes.append(len(request.reply or b"")))
    return sizes


def adam_learner(seed):
    model = nn.ParameterList([torch.ones(1 << 17) for _ in range(2)])
    return noisy(model, seed, torch.optim.AdamW(model.parameters(), fused=True))


@pytest.mark.parametrize("synchronizer_lives", [True, False])
def test_a_joiner_downloads_under_6_bytes_a_parameter_and_does_not_wait_for_a_dead_synchronizer(synchronizer_lives):
    with World(Settings(sync_every=8, warm_up_rounds=0, fragments=2), timing=Timing(tick_s=0.25)) as world:
        world.start("sync", SynchronizerProgram())
        world.start("a", adam_learner(0))
        assert world.run_until(lambda: oldest(world) >= 12, 200)
        if not synchronizer_lives:
            world.processes["sync"].kill()
        sizes, joiner = downloads_of(link := Link()), adam_learner(1)
        world.start("b", joiner, link)
        assert world.run_until(lambda: joiner.joined, 6)
        assert len(joiner.optimizer.state) == 2
        least, most = (5, 6) if synchronizer_lives else (8, 10)
        assert least < sum(sizes) / 2**18 < most


def test_a_joiner_whose_synchronizer_cannot_store_snapshots_gives_up_waiting_for_them():
    def refuse(request):
        if request.operation == "write" and request.key.startswith("snapshots/"):
            raise AccessError("forbidden")

    with World(Settings(sync_every=4, warm_up_rounds=0, fragments=2), timing=Timing(tick_s=0.25)) as world:
        world.start("sync", SynchronizerProgram())
        world.links["sync"].before.append(refuse)
        world.start("a", adam_learner(0))
        assert world.run_until(lambda: oldest(world) >= 4, 200)
        world.start("b", joiner := adam_learner(1))
        assert world.run_until(lambda: joiner.joined, LEAST_WAIT_S + 4)
