"""Every kind of parallelism, in real processes, in one run with a plain learner."""

import pytest
import torch

from farflung.ledger.verify import verify
from farflung.schema import keys
from learner.model.layouts import FIRST_STEPS, ROWS, STEPS, Model, Plain
from support.cluster import EXACT, assert_same, batch, in_background
from support.servers import rank_variables

# An outer rate of 2 moves the weights at every adoption, which a stale or master copy would undo.
SETTINGS = EXACT | {"mode": "lockstep", "sync_every": 3, "fragments": 3, "outer_lr": 2, "outer_momentum": 0}


@pytest.fixture(autouse=True)
def _on_the_same_batches(monkeypatch):
    monkeypatch.setenv("FARFLUNG_SAME_DATA", "allow")


def train_plain(cluster, first, last):
    learner = Plain(seed=0)
    with cluster.join(learner.model, learner.optimizer, "plain") as run:
        learner.steps(run, first, last)
    return learner


def held_out_loss(weights):
    model, (inputs, targets) = Model(), batch(1, 0, 256)
    model.load_state_dict(weights)
    return torch.nn.functional.mse_loss(model(inputs), targets)


@pytest.mark.parametrize(
    ("size", "kinds"),
    [
        (2, "tp pipeline zero fsdp1 fsdp1-originals"),
        (4, "fsdp-tp hsdp experts pipeline"),
        (2, "deepspeed-1 deepspeed-2-round-robin deepspeed-3 deepspeed-3-bf16 deepspeed-1-bf16"),
    ],
)
def test_it_trains_saves_and_restores_as_a_plain_learner_does(make_cluster, tmp_path, redis_url, size, kinds):
    runs = {kind: make_cluster(tmp_path / kind, redis_url).start(**SETTINGS) for kind in kinds.split()}
    new_runs = {kind: make_cluster(tmp_path / f"{kind}-new", redis_url).init(fragments=3) for kind in runs}
    in_bf16 = [kind for kind in runs if size == 2 and kind != "zero" and "bf16" not in kind]
    default_runs = {kind: make_cluster(tmp_path / f"{kind}-default", redis_url) for kind in in_bf16}
    for cluster in default_runs.values():
        cluster.start(sync_every=4, fragments=3)
    make_cluster(tmp_path / "unused", redis_url).init()
    for cluster in runs.values():
        train_plain(cluster, 0, FIRST_STEPS)  # the ranks start from its weights, and from its optimizer's save
        cluster.operator.set({"quorum": 2})
        cluster.operator.checkpoint("early")
    ranks = [cluster.spawn("ranks", "-m", "learner.model.layouts", *runs, **own) for own in rank_variables(size)]
    plains = {}
    for kind, run in runs.items():
        cluster.wait((plain := in_background(train_plain, run, FIRST_STEPS, STEPS)).done, kind, timeout_s=400)
        plains[kind] = plain.result()
    cluster.wait(lambda: all(rank.poll() is not None for rank in ranks), "the ranks to finish", timeout_s=400)
    cluster.finish(*ranks)

    for kind, run in default_runs.items():
        published = run.published()
        for weights in (torch.load(tmp_path / f"{kind}-default-{r}.pt") for r in range(size)):
            assert_same(weights, {name: published[name] for name in weights}, rtol=2**-7, atol=2**-9)
        assert held_out_loss(published) < held_out_loss(Model(seed=1).state_dict()), kind
        assert not any(commit.rejected for commit in run.commits()) and not verify(run.ledger).problems

    for kind, run in runs.items():
        dtype, close = (torch.bfloat16, 0.05) if "bf16" in kind else (torch.float32, 1e-3)
        assert_same(new_runs[kind].published(), Model(seed=1).to(dtype).state_dict())
        shared = [commit.merged for commit in run.commits() if len(commit.merged) > 1]
        assert len(shared) >= 6, kind
        for plain, ours in shared:
            assert (ours.tokens, ours.norm) == (ROWS * plain.steps, pytest.approx(plain.norm, rel=close)), kind
        published, held = run.published(), [torch.load(tmp_path / f"{kind}-{r}.pt") for r in range(size)]
        assert set().union(*held) == published.keys()
        for weights in held:
            assert_same(weights, {name: published[name] for name in weights})
        assert run.learner("ranks").loss == pytest.approx(run.learner("plain").loss, rel=close), kind
        assert not verify(run.ledger).problems

        run.ledger.delete([entry.key for entry in run.ledger.saves(keys.saves("plain"))])
        newcomer = Plain(seed=2)
        run.join(newcomer.model, newcomer.optimizer, "newcomer")
        restored = {name: newcomer.optimizer.state[p] for name, p in newcomer.model.named_parameters()}
        expected = {name: plains[kind].optimizer.state[p] for name, p in plains[kind].model.named_parameters()}
        torch.testing.assert_close(restored, expected, rtol=10 * close, atol=close * (0.1 if "bf16" in kind else 1e-3))
