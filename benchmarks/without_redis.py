"""Two learners of the built-in GPT, with Redis and after its loss for good: the pause, the loss and the requests."""

import sys
import time
from itertools import pairwise

import farflung
from benchmarks.harness import Site, print_table, site
from farflung_services.recipes.catalog import load_recipe
from farflung_services.status.history import history
from farflung_services.status.past import Past

TOKENS = 3_000_000
FARFLUNG = (sys.executable, "-m", "farflung_services.cli")


def measure(run: Site, lose_redis: bool) -> tuple[str, ...]:
    children = [run.synchronizer()]
    children += [run.processes.start(name, *FARFLUNG, "train", "--name", name, "--threads", 1) for name in "ab"]
    run.wait(lambda: any(head.work.tokens > TOKENS / 5 for head in run.ledger.heads()), "a fifth of the run")
    if lose_redis:
        run.redis.kill()
    since = time.time()
    run.processes.finish(children, 900)
    times = sorted([since, *(commit.time for commit in history(run.ledger) if commit.time > since)])
    recipe = load_recipe("gpt", None)
    farflung.load(model := recipe.build_model(), store=run.ledger.store.url)
    requests = sum(one.reads + one.writes for one in Past(run.ledger).traffic().values())
    pause_s = max(late - early for early, late in pairwise(times))
    return f"{pause_s:.1f} s", str(min(run.versions())), f"{recipe.evaluate(model)['loss']:.3f}", f"{requests:,}"


def main() -> None:
    rows = []
    for name, lose_redis in (("is well", False), ("is killed after a fifth of the run", True)):
        with site(total_tokens=TOKENS, start_learners=2) as run:
            rows.append((name, *measure(run, lose_redis)))
    print_table("Without Redis", ("Redis", "longest pause in commits", "rounds", "held-out loss", "requests"), rows)


if __name__ == "__main__":
    main()
