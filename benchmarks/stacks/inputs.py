"""A tiny untrained Llama, its tokenizer, and the text of Python's help topics in the forms that the stacks read."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics

WORDS, HELD_OUT = 24, 256


def _write(path: Path, rows: list[dict[str, str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def prepare(folder: Path, examples: int) -> None:
    import tokenizers
    import torch
    import transformers

    words = " ".join(topics.values()).split()
    texts = list(dict.fromkeys(" ".join(words[start : start + WORDS]) for start in range(0, len(words), WORDS)))
    random.Random(0).shuffle(texts)
    splits = {"test": texts[:HELD_OUT], "train": texts[HELD_OUT : HELD_OUT + examples]}
    for name, split in splits.items():
        _write(folder / "text" / f"{name}.jsonl", [{"text": text} for text in split])
        pairs = [{"prompt": text[:30], "chosen": text[30:], "rejected": text[:29:-1]} for text in split]
        _write(folder / "pairs" / f"{name}.jsonl", pairs)
        _write(folder / f"titan-{name}" / "data.json", [{"text": text} for text in split])
    described = {name: {"file_name": f"text/{name}.jsonl", "columns": {"prompt": "text"}} for name in splits}
    (folder / "dataset_info.json").write_text(json.dumps(described))
    (folder / "rewards.py").write_text(
        "def spaces(completions, **_):\n    return [c.count(' ') for c in completions]\n"
    )

    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts[HELD_OUT:], 512, show_progress=False, special_tokens=["<s>", "</s>", "<pad>"])
    base = folder / "base"
    base.mkdir()
    pieces.save(str(base / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    (base / "tokenizer_config.json").write_text(json.dumps(special | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, bos_token_id=0, eos_token_id=1, pad_token_id=2, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(base)
