import pytest
import tokenizers
import transformers

from support.cluster import TESTS
from support.servers import free_port

EXAMPLES = TESTS.parent / "examples"
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port")


def run_example(cluster, tokens_per_step, *command):
    cluster.start(sync_every=4, total_tokens=12 * tokens_per_step)
    cluster.finish(cluster.spawn("one", *command, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES=""))
    assert "one: budget after 1" in cluster.log("one")
    merged = [commit.merged[0] for commit in cluster.commits()]
    assert merged and all(entry.norm > 0 and entry.tokens == entry.steps * tokens_per_step for entry in merged)


@pytest.mark.parametrize("script", ["plain.py", "with_accelerate.py", "with_lightning.py"])
def test_single_process(cluster, script):
    run_example(cluster, 256, EXAMPLES / script)


def test_torchrun(cluster):
    run_example(cluster, 256, *TORCHRUN, free_port(), EXAMPLES / "multi_gpu.py", "--fsdp")


def test_trainer(cluster, tmp_path):
    text = EXAMPLES / "with_trainer.py"
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(text)], vocab_size=260, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(tmp_path / "tiny")
    config = transformers.GPT2Config(vocab_size=260, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    run_example(cluster, 128, text, text, tmp_path / "tiny")
