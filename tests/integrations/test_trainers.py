"""The Hugging Face Trainer, PEFT and Lightning."""

import lightning
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

from farflung.integrations import lightning as for_lightning
from farflung.integrations import transformers as for_transformers
from farflung.ledger.export import export
from support.cluster import assert_same, small_model

REAL, PADDED = 5, 8
OWN_DATA = {"share_data": False}


def tiny_gpt(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=300, n_positions=64, n_embd=32, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def examples():
    mask = [1] * REAL + [0] * (PADDED - REAL)
    return [{"input_ids": [n] * PADDED, "labels": [n] * PADDED, "attention_mask": mask} for n in range(200)]


def trainer(cluster, name, model, callback_options=None, **options):
    seen = []
    model.register_forward_pre_hook(lambda _, __, kw: seen.extend(kw["input_ids"][:, 0].tolist()), with_kwargs=True)
    callback = for_transformers.FarflungCallback(
        store=cluster.store, redis=cluster.redis, name=name, **callback_options or {}
    )
    defaults = {"max_steps": 1000, "save_steps": 1000, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(
        cluster.folder / name,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **defaults | options,
    )
    built = transformers.Trainer(model, arguments, None, examples(), examples()[:4], callbacks=[callback])
    return built, callback, seen


def test_the_trainer_counts_real_tokens_and_stops_with_the_run(cluster):
    cluster.start(sync_every=4, total_tokens=10 * 4 * REAL)
    model = tiny_gpt()
    built, callback, _ = trainer(
        cluster, "a", model, {"schedule": lambda progress: 1 - progress / 2}, eval_strategy="steps", eval_steps=3
    )
    built.train()
    assert (built.state.global_step, callback.run.stop_reason, cluster.status().tokens) == (10, "budget", 200)
    assert built.optimizer.param_groups[0]["lr"] == pytest.approx(0.005)
    assert_same(load_file(cluster.folder / "a" / "checkpoint-10" / "model.safetensors"), cluster.published())

    export(cluster.ledger, cluster.folder / "exported")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(cluster.folder / "exported")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(loaded.state_dict(), model.state_dict())


def test_the_trainers_checkpoint_keeps_its_optimizer_and_data_and_the_run_its_weights(cluster):
    cluster.start(sync_every=4)
    first, _, seen_first = trainer(cluster, "a", tiny_gpt(), OWN_DATA, max_steps=6, save_steps=3)
    first.train()
    other, _, seen_other = trainer(cluster, "b", tiny_gpt(1), OWN_DATA, max_steps=6)
    other.train()
    assert seen_other != seen_first

    class Look(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **_):
            self.weights = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
            self.steps = {int(state["step"]) for state in optimizer.state.values()}

    published, look = cluster.published(), Look()
    again, _, seen_again = trainer(cluster, "a", tiny_gpt(2), OWN_DATA, max_steps=6)
    again.add_callback(look)
    again.train(resume_from_checkpoint=str(cluster.folder / "a" / "checkpoint-3"))
    assert_same(look.weights, published)
    assert (look.steps, seen_again) == ({3}, seen_first[12:])


def test_with_lora_only_the_adapter_travels(cluster):
    cluster.start(sync_every=4, total_tokens=8 * 4 * REAL)
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_gpt(), lora)
    trainer(cluster, "a", model)[0].train()
    assert cluster.ledger.genesis().layout.parameters == 2 * (32 + 96)
    assert all(commit.merged[0].ref.size < 400 for commit in cluster.commits())

    export(cluster.ledger, cluster.folder / "adapter")
    loaded, inputs = peft.PeftModel.from_pretrained(tiny_gpt(), cluster.folder / "adapter"), torch.arange(8)[None]
    assert torch.equal(loaded.eval()(input_ids=inputs).logits, model.eval()(input_ids=inputs).logits)
    assert not torch.equal(loaded(input_ids=inputs).logits, tiny_gpt().eval()(input_ids=inputs).logits)


class Module(lightning.LightningModule):
    def __init__(self, seed=0, fail_at=None):
        super().__init__()
        self.net, self.fail_at = small_model(seed), fail_at

    def training_step(self, inputs):
        if not hasattr(self, "first"):
            steps = {int(state["step"]) for state in self.trainer.optimizers[0].state.values()}
            self.first = ({name: tensor.clone() for name, tensor in self.state_dict().items()}, steps)
        if self.global_step == self.fail_at:
            raise ZeroDivisionError
        return self.net(inputs).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])]


def fit(cluster, module, checkpoint=None, **options):
    callback = for_lightning.FarflungCallback(store=cluster.store, redis=cluster.redis, name="a")
    saver = ModelCheckpoint(cluster.folder, "{step}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    built = lightning.Trainer(
        accelerator="cpu", accumulate_grad_batches=2, callbacks=[callback, saver], **quiet | options
    )
    built.fit(module, torch.utils.data.DataLoader(torch.randn(24, 8), batch_size=3), ckpt_path=checkpoint)
    return built


def test_lightning_stops_with_the_run_and_resumes_its_own_checkpoint(cluster):
    cluster.start(sync_every=4, total_tokens=10 * 6)
    assert fit(cluster, Module(), max_epochs=50, min_epochs=20).global_step == 10
    assert cluster.status().tokens == 60
    published = cluster.published()
    assert_same(torch.load(cluster.folder / "step=10.ckpt", weights_only=False)["state_dict"], published)

    cluster.operator.set({"total_tokens": 10**6})
    again = Module(1)
    assert fit(cluster, again, cluster.folder / "step=4.ckpt", max_epochs=2).global_step == 8
    assert_same(again.first[0], published)
    assert again.first[1] == {4}
    assert_same(again.state_dict(), cluster.published())


def test_an_exception_in_lightning_leaves_the_run(cluster):
    with pytest.raises(ZeroDivisionError):
        fit(cluster.init(), Module(fail_at=2), max_epochs=1)
    assert cluster.state_of("a") == "left"
