"""Fine-tune a Hugging Face language model on a text file for two epochs, which all the learners share.

FARFLUNG_LEARNER=one python examples/with_trainer.py TEXT [MODEL]
farflung export my-model        # a folder for from_pretrained
"""

import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from farflung.integrations.transformers import FarflungCallback

LENGTH = 64
HELD_OUT = 0.05


def read_blocks(path: str, model_name: str) -> tuple[list[dict], list[dict]]:
    """Training blocks, and held-out ones from the end of the text."""
    ids = AutoTokenizer.from_pretrained(model_name)(Path(path).read_text("utf-8-sig"), verbose=False)["input_ids"]
    blocks = [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH, LENGTH)]
    examples = [{"input_ids": block, "labels": block} for block in blocks]
    split = int(len(examples) * (1 - HELD_OUT))
    return examples[:split], examples[split:]


def main(path: str, model_name: str = "distilbert/distilgpt2") -> None:
    callback = FarflungCallback()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            num_train_epochs=2,  # of the whole run, as is the schedule
            lr_scheduler_type="cosine",
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(model_name)
        Trainer(model, arguments, train_dataset=read_blocks(path, model_name)[0], callbacks=[callback]).train()
    run = callback.run
    print(f"{run.name}: {run.stop_reason} after {run.steps} steps")


if __name__ == "__main__":
    main(*sys.argv[1:])
