"""Fit the failure model's unpublished parameters to Table 1 of the Decoupled DiLoCo paper, or check the fit.

python -m benchmarks.quality.fit [--search]
"""

import argparse
from collections.abc import Sequence
from statistics import fmean

from farflung_services.simulator.experiment import Experiment
from farflung_services.simulator.failures import Cluster, Hardware

CHIPS = (150_000, 300_000, 600_000, 1_200_000, 2_400_000)
TABLE = {
    (1, False): ((72, 72), (57, 57), (38, 38), (27, 27), (18, 18)),
    (1, True): ((88, 88), (80, 81), (69, 69), (58, 59), (40, 42)),
    (8, True): ((98, 100), (96, 100), (94, 100), (88, 100), (80, 99)),
}
"""Goodput and uptime in percent, by learners and elasticity."""
BOUNDS = ((6, 13), (10, 300), (0.5, 3), (0.5, 4), (10, 60), (10, 60))
"""Of the slice's size as a power of two, and of `Hardware`'s fields after it."""
SEARCH_FAILURES = 1500

Table = dict[tuple[int, bool], list[tuple[float, float]]]


def simulated(hardware: Hardware, seed: int = 0, failures: int | None = None) -> Table:
    def cell(cluster: Cluster) -> tuple[float, float]:
        duration_s = failures and failures / hardware.failures_per_s(cluster.chips)
        found = Experiment(hardware, duration_s=duration_s, seed=seed).availability(cluster)
        return 100 * found.goodput, 100 * found.uptime

    return {row: [cell(Cluster(chips, *row)) for chips in CHIPS] for row in TABLE}


def errors(table: Table) -> list[float]:
    cells = (pair for row in TABLE for pair in zip(table[row], TABLE[row], strict=True))
    return [abs(ours - theirs) for cell in cells for ours, theirs in zip(*cell, strict=True)]


def search() -> Hardware:
    from scipy.optimize import differential_evolution

    def hardware(point: Sequence[float]) -> Hardware:
        return Hardware(365.0, 1 << round(point[0]), *(float(f"{value:.2g}") for value in point[1:]))

    def error(point: Sequence[float]) -> float:
        return fmean(off**2 for off in errors(simulated(hardware(point), seed=1, failures=SEARCH_FAILURES)))

    return hardware(differential_evolution(error, BOUNDS, popsize=3, maxiter=12, polish=False, seed=0).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", action="store_true", help="fit afresh, which takes a minute")
    hardware = search() if parser.parse_args().search else Hardware()
    table = simulated(hardware)
    print(hardware)
    for (learners, elastic), row in TABLE.items():
        pairs = zip(table[learners, elastic], row, strict=True)
        cells = (f"{ours[0]:.0f} / {ours[1]:.0f} ({paper[0]} / {paper[1]})" for ours, paper in pairs)
        print(f"| {learners}{'' if elastic else ', not elastic'} | {' | '.join(cells)} |")
    print(f"off by {fmean(errors(table)):.2f} points on average, and {max(errors(table)):.1f} at most")


if __name__ == "__main__":
    main()
