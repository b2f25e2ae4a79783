"""With the callback alone, a trainer's epochs, steps and schedule describe the whole run."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from farflung.integrations.transformers import FarflungCallback
from farflung.schema.errors import UsageError
from farflung_services.status.past import Past
from support.cluster import assert_same
from support.servers import rank_variables

SCRIPT = Path(__file__).with_name("whole_run.py")
EXAMPLES = 61


def train(cluster, names, kind, **options):
    cluster.finish(*[cluster.spawn(name, SCRIPT, kind, json.dumps(options)) for name in names])
    return [steps(cluster, name) for name in names]


def steps(cluster, name):
    return [json.loads(line[5:]) for line in cluster.log(name).splitlines() if line.startswith("step ")]


def seen(*learners):
    return Counter(number for learner in learners for step in learner for number in step["examples"])


@pytest.mark.parametrize("kind", ["trainer", "grouped", "sft", "lightning"])
def test_two_learners_train_two_epochs_between_them_on_one_schedule(cluster, kind):
    cluster.start(sync_every=4, start_learners=2)
    learners = train(cluster, "ab", kind, epochs=2, saves="epoch" if kind == "trainer" else "no")
    assert all(learners) and seen(*learners) == Counter(2 * list(range(EXAMPLES)))
    rates = [step["rate"] for learner in learners for step in learner]
    assert max(rates) > 0.8 and min(learner[-1]["rate"] for learner in learners) < 0.35
    assert cluster.wait(lambda: cluster.status().state == "finished", "the run to finish")
    assert {("learning_rate", "a"), ("learning_rate", "b")} <= Past(cluster.ledger).curves().keys()
    for name in "ab" if kind == "trainer" else "":
        saves = [float(line[6:]) for line in cluster.log(name).splitlines() if line.startswith("saved ")]
        assert len(saves) == 2 and 1 <= saves[0] < saves[1], cluster.log(name)


def test_grpo_keeps_its_groups_whole_and_follows_the_runs_schedule(cluster):
    cluster.start(sync_every=4, start_learners=2)
    learners = train(cluster, "ab", "grpo", epochs=1)
    assert all(learners) and seen(*learners) == Counter(2 * list(range(EXAMPLES - 1)))
    assert all(set(Counter(step["examples"]).values()) == {2} for learner in learners for step in learner)
    assert max(step["rate"] for learner in learners for step in learner) > 0.8
    assert min(learner[-1]["rate"] for learner in learners) < 0.35


@pytest.mark.parametrize("kind", ["stream", "lightning"])
def test_max_steps_counts_the_steps_of_all_learners(cluster, kind):
    cluster.start(sync_every=4, start_learners=2)
    assert list(seen(*train(cluster, "ab", kind, steps=12)).values()) == [1] * 48


def test_after_a_crash_on_an_empty_disk_the_schedule_goes_on_and_logs_its_real_rate(cluster):
    cluster.start(sync_every=2)
    assert cluster.spawn("a", SCRIPT, "trainer", json.dumps({"epochs": 2, "die_at": 15})).wait(120) == 9
    before = steps(cluster, "a")
    after = train(cluster, "a", "trainer", epochs=2)[0][len(before) :]
    assert min(seen(before, after).values()) >= 2 and len(seen(before, after)) == EXAMPLES
    assert all(step["rate"] > 0 for step in after[1:]) and after[-1]["rate"] < 0.15
    logged = [float(line.split()[1]) for line in cluster.log("a").splitlines() if line.startswith("logged ")]
    assert logged[-len(after) :] == pytest.approx([step["rate"] for step in after])


def test_the_trainer_with_deepspeed_shares_the_data_among_its_ranks(cluster):
    cluster.start(sync_every=4)
    options = json.dumps({"steps": 6})
    ranks = [
        cluster.spawn(f"r{n}", SCRIPT, "deepspeed", options, FARFLUNG_LEARNER="a", **variables)
        for n, variables in enumerate(rank_variables(2))
    ]
    cluster.finish(*ranks)
    assert list(seen(steps(cluster, "r0"), steps(cluster, "r1")).values()) == [1] * 48
    assert all(entry.norm > 0 for commit in cluster.commits() for entry in commit.merged) and cluster.version()


def test_lightning_joins_under_fsdp1(cluster):
    cluster.start(sync_every=4)
    cluster.finish(*[cluster.spawn("a", "-m", "integrations.lightning_fsdp", **own) for own in rank_variables(2)])
    for rank in range(2):
        assert_same(torch.load(cluster.folder / f"weights-{rank}.pt"), cluster.published())
    assert cluster.status().tokens == 96 and all(commit.merged[0].norm > 0 for commit in cluster.commits())


def test_data_parallel_is_refused_with_the_remedy():
    with pytest.raises(UsageError, match=r"nn.DataParallel.*torchrun --nproc-per-node 4"):
        FarflungCallback().on_train_begin(SimpleNamespace(n_gpu=4), None, None)
