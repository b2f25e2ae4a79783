from functools import partial

import pytest
import tokenizers
import torch
import transformers

from support.cluster import TESTS, assert_same
from support.servers import free_port, rank_variables

EXAMPLES = TESTS.parent / "examples"
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port")


def run_example(cluster, tokens_per_step, *command, ranks=0):
    cluster.start(sync_every=4, total_tokens=12 * tokens_per_step)
    spawn = partial(cluster.spawn, "one", *command, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    cluster.finish(*([spawn(**variables) for variables in rank_variables(ranks)] or [spawn()]))
    assert "one: budget after 1" in cluster.log("one")
    merged = [commit.merged[0] for commit in cluster.commits()]
    assert merged and all(entry.norm > 0 and entry.tokens == entry.steps * tokens_per_step for entry in merged)


@pytest.mark.parametrize("script", ["plain.py", "with_accelerate.py", "with_lightning.py"])
def test_single_process(cluster, script):
    run_example(cluster, 256, EXAMPLES / script)


def test_torchrun(cluster):
    run_example(cluster, 256, *TORCHRUN, free_port(), EXAMPLES / "multi_gpu.py", "--fsdp")


@pytest.mark.parametrize(
    ("command", "tokens"),
    [
        ("multi_gpu.py --fsdp1", 256),
        ("multi_gpu.py --zero", 256),
        ("with_tensor_parallel.py", 64),
        ("with_pipeline.py", 64),
    ],
)
def test_two_ranks(cluster, command, tokens):
    script, *flags = command.split()
    run_example(cluster, tokens, EXAMPLES / script, *flags, ranks=2)


def test_deepspeed(cluster):
    run_example(cluster, 128, "-m", "support.deepspeed_on_gloo", EXAMPLES / "with_deepspeed.py", 3, ranks=2)


def test_trainer(cluster, tmp_path):
    text = EXAMPLES / "with_trainer.py"
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(text)], vocab_size=260, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(tmp_path / "tiny")
    config = transformers.GPT2Config(vocab_size=260, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    run_example(cluster, 128, text, text, tmp_path / "tiny")


def test_the_nanogpt_loop_trains_apart_and_alone(cluster):
    alone, learner = (EXAMPLES / "nanogpt" / name for name in ("alone.py", "learner.py"))
    cluster.start(sync_every=4, total_tokens=40 * 256, start_learners=2)
    cluster.finish(*[cluster.spawn(name, learner, alone, 20) for name in "ab"])
    first = {beat.about.first_batches for _, beat in cluster.channel.learners()}
    assert len(first) == 2 and cluster.status().state == "finished"
    assert_same(torch.load(cluster.folder / "ckpt.pt")["model"], cluster.published())
    (cluster.folder / "ckpt.pt").unlink()
    cluster.finish(cluster.spawn("alone", alone, alone, 3))
    assert "iteration 3: validation loss" in cluster.log("alone")
