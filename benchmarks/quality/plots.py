"""The study's plots: held-out loss against trained tokens, and against bytes."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.quality import models
from benchmarks.quality.claims import TABLES
from benchmarks.quality.results import Results

TITLES = {"gpt": "Dense GPT", "moe": "Mixture-of-experts GPT", "vit": "Vision transformer"}


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10.5, 3.7), layout="constrained")
    for row, panel in zip(TABLES["shipped"][:3], figure.subplots(1, 3), strict=True):
        trial, ([ours], [theirs]) = row.trial, results.compare(row)
        vision = "accuracy" in ours
        total = trial.steps * models.recipe(trial.recipe).tokens_per_step / (1e3 if vision else 1e6)
        along = [total * (point + 1) / trial.points for point in range(trial.points)]
        for result, label, colour in ((theirs, "data-parallel", "#8c8c8c"), (ours, "Farflung", "#1f6fb5")):
            final = f"{result['accuracy']:.1%}" if vision else f"{result['loss']:.3f}"
            panel.plot(along, result["curve"], "o-", markersize=3, color=colour, label=f"{label}: {final}")
        panel.set(title=TITLES[trial.recipe], xlabel="thousands of images" if vision else "millions of tokens")
        panel.set_xlim(left=0)
        panel.legend(frameon=False, loc="upper right", title="final accuracy" if vision else "final loss")
        panel.margins(y=0.12)
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("held-out loss")
    fewer = min(theirs["bytes"] / ours["bytes"] for [ours], [theirs] in map(results.compare, TABLES["shipped"]))
    title = f"Four learners with default settings, sending {fewer:.0f} times fewer bytes than tuned data-parallel"
    figure.suptitle(title, fontweight="bold")
    figure.savefig(path, dpi=120)


def draw_frontier(results: Results, path: Path, seeds: int) -> None:
    figure = Figure(figsize=(10.5, 4), layout="constrained")
    recipes = list(dict.fromkeys(row.trial.recipe for row in TABLES["codecs"]))
    for recipe, panel in zip(recipes, figure.subplots(1, len(recipes), sharey=True), strict=True):
        lines: dict[str, list[tuple[float, float, float, float]]] = {"int4": [(1.0, 0.0, 0.0, 0.0)]}
        for row in (row for row in TABLES["codecs"] if row.trial.recipe == recipe):
            pairs = list(zip(*results.compare(row, seeds), strict=True))
            changes = [100 * (ours["loss"] / theirs["loss"] - 1) for ours, theirs in pairs]
            share, mean = fmean(ours["bytes"] / theirs["bytes"] for ours, theirs in pairs), fmean(changes)
            point = (share, mean, mean - min(changes), max(changes) - mean)
            lines.setdefault(row.title.split(", ")[1], []).append(point)
        for codec, points in lines.items():
            shares, means, *spread = zip(*points, strict=True)
            panel.errorbar(shares, means, spread, marker="o", capsize=3, label=codec)
        panel.set(title=recipe, xlabel="bytes a trained step, as a share of int4's", xlim=(0, 1.05))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("held-out loss above int4's, in %")
    figure.axes[-1].legend(frameon=False, title="H 24, and to its left H 48")
    figure.savefig(path, dpi=120)
