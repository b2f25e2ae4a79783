"""Goodput and uptime against the number of chips."""

from dataclasses import replace
from pathlib import Path

from farflung.schema.errors import UsageError
from farflung_services.simulator.experiment import Experiment, ways
from farflung_services.simulator.failures import Cluster

HALVINGS = 4
FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"non-elastic": "#8c8c8c", "elastic": "#d9822b", "decoupled": "#1f6fb5"}


def draw(experiment: Experiment, cluster: Cluster, path: Path) -> None:
    """From a sixteenth of the cluster's chips up to all of them."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"cannot tell what to draw from the name {path.name!r}; end it in {', '.join(FORMATS)}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs matplotlib; run `pip install matplotlib`") from None

    sizes = sorted({max(cluster.learners, cluster.chips >> halvings) for halvings in range(HALVINGS + 1)})
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = dict(zip(("goodput", "uptime"), figure.subplots(1, 2, sharey=True), strict=True))
    for name, way in ways(cluster).items():
        found = [experiment.availability(replace(way, chips=chips)) for chips in sizes]
        label = f"decoupled, {way.learners} learners" if way.learners > 1 else f"data-parallel, {name}"
        for measure, panel in panels.items():
            panel.plot(sizes, [100 * getattr(one, measure) for one in found], "o-", color=_COLOURS[name], label=label)
    for measure, panel in panels.items():
        panel.set(title=f"{measure.capitalize()}, %", xlabel="chips", xscale="log", ylim=(0, 103))
        panel.set_xticks(sizes, [f"{chips:,}" for chips in sizes])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels["goodput"].legend(frameon=False, loc="lower left")
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; give --plot a file in a writable folder") from None
