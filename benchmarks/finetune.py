"""Two Hugging Face Trainers fine-tune distilgpt2 over MinIO and Redis, and one is killed and restarted.

python -m benchmarks.finetune TEXT
"""

import math
import sys

import torch
from examples.with_trainer import read_blocks
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import ROOT
from benchmarks.harness import print_table, site
from farflung.ledger.export import export
from farflung_services.admin.history import history

MODEL = "distilbert/distilgpt2"
TOKENS, H, HELD_OUT_BLOCKS = 96 * 128, 6, 32


def perplexity(model: torch.nn.Module, blocks: list[dict]) -> float:
    ids = torch.tensor([block["input_ids"] for block in blocks[:HELD_OUT_BLOCKS]])
    with torch.no_grad():
        return math.exp(torch.stack([model.eval()(part, labels=part).loss for part in ids.split(8)]).mean())


def main(text: str) -> None:
    held_out = read_blocks(text, MODEL)[1]
    before = perplexity(AutoModelForCausalLM.from_pretrained(MODEL), held_out)
    with site(sync_every=H, fragments=4, total_tokens=TOKENS, start_learners=2) as run:

        def start(name: str):
            return run.processes.start(
                name, sys.executable, ROOT / "examples/with_trainer.py", text, FARFLUNG_LEARNER=name
            )

        run.synchronizer()
        start("steady")
        victim = start("spot")
        run.wait(lambda: min(run.versions()) >= 2, "two versions", 1800)
        victim.kill()
        victim.wait()
        killed_at = run.versions()
        start("spot")
        run.wait(lambda: all(child.poll() == 0 for child in run.processes.children.values()), "the end", 3600)
        commits, parameters = list(history(run.ledger)), run.ledger.genesis().layout.parameters
        export(run.ledger, run.processes.folder / "tuned")
        tuned = AutoModelForCausalLM.from_pretrained(run.processes.folder / "tuned")
        after, tokenizer = perplexity(tuned, held_out), AutoTokenizer.from_pretrained(MODEL)
        torch.manual_seed(0)
        sample = tuned.generate(
            **tokenizer("ROMEO:\n", return_tensors="pt"), max_new_tokens=48, do_sample=True, top_k=20
        )
    later = [commit for commit in commits if commit.version > killed_at[commit.fragment] + 1]
    size = sum(c.update.size + sum(e.stored.size for e in c.merged) / len(c.merged) for c in commits) / len(commits)
    rows = [
        ("held-out perplexity, before and after", f"{before:.1f}, {after:.1f}"),
        ("tokens, commits", f"{max(commit.tally.total for commit in commits):,}, {len(commits)}"),
        ("commits with the restarted learner", sum(e.learner == "spot" for c in later for e in c.merged)),
        ("bytes a parameter, learner and round", f"{4 * size / parameters:.2f}"),
    ]
    print_table(f"Fine-tuning {MODEL}", ("measure", "figure"), rows)
    print(f"\n{tokenizer.decode(sample[0])}")


if __name__ == "__main__":
    main(sys.argv[1])
