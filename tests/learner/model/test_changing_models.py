"""Models that change in ways that a run can follow."""

import lightning
import pytest
import schedulefree
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn

import farflung
from farflung.integrations.lightning import FarflungCallback
from farflung.ledger.export import export
from farflung.schema import keys
from farflung.schema.errors import ModelMismatchError, UsageError
from support.cluster import Learner, assert_same, batch, small_model, step_until, train_step


def train(run, model, optimizer, steps):
    for _ in range(steps):
        train_step(model, optimizer, 0, run.steps)
        run.step(tokens=16)


@pytest.mark.parametrize("known_by", ["also_sync", "the optimizer"])
def test_a_layer_that_is_unfrozen_later_reaches_the_run(cluster, known_by):
    model, named = small_model(), known_by == "also_sync"
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[2].parameters() if named else model.parameters(), 1e-2)
    with cluster.start(sync_every=4).join(model, optimizer, "a", also_sync=["0.*"] * named) as run:
        train(run, model, optimizer, 6)
        assert torch.equal(model[0].weight, small_model()[0].weight)
        model[0].requires_grad_(True)
        if named:
            optimizer.add_param_group({"params": model[0].parameters()})
        train(run, model, optimizer, 12)
    assert_same(model.state_dict(), cluster.published())
    assert (cluster.published()["0.weight"] - small_model()[0].weight).abs().max() > 0.01


def test_two_networks_that_take_turns_both_reach_the_run(cluster):
    model = small_model()
    optimizers = [torch.optim.AdamW(model[n].parameters(), 1e-2) for n in (0, 2)]
    model[0].requires_grad_(False)
    with cluster.start(sync_every=4).join(model, optimizers, "a") as run:
        for step in range(12):
            model[0].requires_grad_(step % 2 == 0)
            model[2].requires_grad_(step % 2 == 1)
            train(run, model, optimizers[step % 2], 1)
    published, initial = cluster.published(), small_model().state_dict()
    assert all((published[name] - initial[name]).abs().max() > 0.01 for name in initial)


def test_an_ema_teacher_is_averaged_and_takes_no_outer_momentum(cluster):
    model = nn.ModuleDict({"student": small_model(), "teacher": small_model().requires_grad_(False)})
    student, teacher = model.values()
    optimizer = torch.optim.AdamW(student.parameters(), 1e-2)
    cluster.start(sync_every=4, mode="lockstep", upload_codec="fp32", download_codec="fp32")
    with cluster.join(model, optimizer, "a", also_sync="teacher.*") as run:
        for _ in range(16):
            train_step(student, optimizer, 0, run.steps)
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.2)
            sent = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            run.step(tokens=16)
    published = cluster.published()
    torch.testing.assert_close(published["teacher.0.weight"], sent["teacher.0.weight"])
    assert not torch.allclose(published["student.0.weight"], sent["student.0.weight"], atol=1e-4)
    assert not torch.allclose(published["teacher.0.weight"], small_model()[0].weight, atol=1e-2)


def test_a_pattern_that_matches_nothing_or_comes_too_late_is_named(cluster):
    model = small_model()
    model[0].requires_grad_(False)
    cluster.start()
    with pytest.raises(UsageError, match="'teacher', which matches no tensor"):
        cluster.join(model, None, "a", also_sync="teacher")
    cluster.join(model, None, "a").leave()
    with pytest.raises(ModelMismatchError, match="started without also_sync"):
        cluster.join(model, None, "a", also_sync="0.*")


def test_lightnings_backbone_finetuning_needs_the_callback_alone(cluster):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, _, self.head = small_model()

        def training_step(self, inputs):
            return (self.head(self.backbone(inputs).tanh()) - inputs[:, :4]).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.head.parameters(), 1e-2)

    cluster.start(sync_every=4)
    callbacks = [BackboneFinetuning(1), FarflungCallback(store=cluster.store, redis=cluster.redis, name="a")]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer, module = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, **quiet), Module()
    trainer.fit(module, torch.utils.data.DataLoader(batch(0, 0, 32)[0], batch_size=4))
    assert_same(module.state_dict(), cluster.published())
    assert (module.backbone.weight - small_model()[0].weight).abs().max() > 1e-3


class Counting(nn.Linear):
    seen = 0

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]

    def forward(self, inputs):
        self.seen += 1
        return super().forward(inputs)


def test_extra_state_survives_a_restart_and_reaches_exports_and_newcomers(cluster, monkeypatch):
    monkeypatch.setenv("FARFLUNG_SAME_DATA", "allow")
    cluster.start(sync_every=4)
    for name, expected in (("a", 0), ("a", 9), ("b", 18)):
        model = Counting(8, 4)
        with cluster.join(model, optimizer := torch.optim.AdamW(model.parameters()), name) as run:
            assert model.seen == expected
            train(run, model, optimizer, 9)
    export(cluster.ledger, cluster.folder / "model.pt")
    exported, loaded = Counting(8, 4), Counting(8, 4)
    exported.load_state_dict(torch.load(cluster.folder / "model.pt"))
    farflung.load(loaded, store=cluster.store)
    assert exported.seen == loaded.seen == 27


@pytest.mark.parametrize("name", ["a", "newcomer"])
def test_a_save_that_lands_late_does_not_pass_for_the_newest(cluster, name):
    def train_and_leave():
        model = Counting(8, 4)
        with cluster.join(model, optimizer := torch.optim.AdamW(model.parameters()), "a") as run:
            train(run, model, optimizer, 9)

    ledger = cluster.start(sync_every=4).ledger
    train_and_leave()
    earlier = {entry.key: ledger.store.get(entry.key, entry.size) for entry in ledger.saves(keys.SAVES)}
    train_and_leave()
    for key, data in earlier.items():
        ledger.put(key, data)

    model = Counting(8, 4)
    cluster.join(model, optimizer := torch.optim.AdamW(model.parameters()), name)
    assert (model.seen, optimizer.state[model.weight]["step"]) == (18, 18)


def test_extra_state_that_cannot_be_stored_is_refused_by_name(cluster):
    model = Counting(8, 4)
    model.seen = object()
    with pytest.raises(ModelMismatchError, match="'_extra_state' cannot be saved"):
        cluster.start().join(model, None, "a")


def test_a_schedule_free_optimizer_goes_on_improving_after_restarts(cluster):
    cluster.start(sync_every=8)
    losses, (inputs, targets) = [], batch(9, 0, 500)
    for _ in range(3):
        model = small_model()
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 1e-2)
        optimizer.train()
        with cluster.join(model, optimizer, "a") as run:
            train(run, model, optimizer, 40)
            optimizer.eval()
        losses.append(nn.functional.mse_loss(model(inputs), targets).item())
    assert (run.steps, optimizer.param_groups[0]["k"]) == (120, 120)
    assert losses[0] > losses[1] > losses[2]


def warnings(cluster):
    return {alert.code: alert.message for alert in cluster.status().warnings}


def test_of_two_learners_on_the_same_batches_one_stops(cluster):
    cluster.start(sync_every=4)
    learners = [Learner(cluster, name) for name in "abc"]
    learners[1].run.data_seed = learners[0].run.data_seed
    with pytest.raises(farflung.FarflungError, match=r"[ab] stops, since it and [ab] began with the very same batches"):
        step_until(learners, lambda: False, "the error")


def test_learners_that_are_allowed_the_same_batches_are_named_and_others_are_not(cluster, monkeypatch):
    monkeypatch.setenv("FARFLUNG_SAME_DATA", "allow")
    cluster.start(sync_every=4)
    learners = [Learner(cluster, name) for name in "abc"]
    learners[1].run.data_seed = learners[0].run.data_seed
    step_until(learners, lambda: "same_data" in warnings(cluster), "the warning")
    assert warnings(cluster)["same_data"].startswith("a, b ")


def test_a_learner_whose_weights_do_not_move_is_named(cluster, caplog):
    cluster.start(sync_every=4)
    still, moving = Learner(cluster, "still"), Learner(cluster, "moving")
    still.optimizer.param_groups[0]["lr"] = 3e-8
    step_until([still, moving], lambda: "not moving" in cluster.learner("still").problem, "the warning")
    assert "not moving" in caplog.text and not cluster.learner("moving").problem


def test_a_generated_name_and_replaced_weights_are_reported(cluster, caplog):
    cluster.start(sync_every=4)
    Learner(cluster, "first")
    Learner(cluster, "same")
    assert "replaced" not in caplog.text
    nameless = Learner(cluster, None, small_model(1))
    assert f"have replaced different ones in the model of {nameless.run.name}" in caplog.text
    step_until([nameless], lambda: nameless.run.name in warnings(cluster).get("generated_name", ""), "the warning")
