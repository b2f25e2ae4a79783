"""How time and memory grow with the model: one learner, eight fragments, the default codec, hashes and snapshots on.

    python -m benchmarks.sizes [NAME ...]

The largest needs about 16 GB of memory and 20 GB of disk.
"""

import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.harness import Site, peak_bytes, print_table, site

FRAGMENTS, H, VERSIONS = 8, 8, 4
WRITTEN = ("contributions", "updates", "snapshots", "saves", "commits", "journal")
MODELS = {
    "25M": ("--layers", 24, "--width", 1024, "--step-s", 0.25),
    "25M+AdamW": ("--layers", 24, "--width", 1024, "--step-s", 0.25, "--adam"),
    "250M": ("--layers", 15, "--width", 4096, "--step-s", 1),
    "557M": ("--layers", 1, "--width", 23600, "--step-s", 2),  # one tensor of 2.07 GiB
}


def measure(name: str) -> list[str]:
    with site(sync_every=H, fragments=FRAGMENTS, snapshot_every=VERSIONS) as run:
        synchronizer = psutil.Process(run.synchronizer().pid)
        run.wait(run.channel.leases, "the synchronizer")
        imports = synchronizer.memory_info().rss
        learner = psutil.Process(run.learner("a", *MODELS[name]).pid)
        run.wait(lambda: min(run.versions()) >= 1, "the first versions")
        before = (sum(run.versions()), *(sum(process.cpu_times()[:2]) for process in (synchronizer, learner)))
        run.wait(lambda: min(run.versions()) > VERSIONS, "the rounds")
        after = (sum(run.versions()), *(sum(process.cpu_times()[:2]) for process in (synchronizer, learner)))
        peak, parameters = peak_bytes(synchronizer.pid) - imports, run.ledger.genesis().layout.parameters
        run.stop()
        extra = run.processes.report("a")["extra_bytes"]
    rounds, *seconds = (later - earlier for earlier, later in zip(before, after, strict=True))
    nanoseconds = [f"{1e9 * s / (rounds / FRAGMENTS * parameters):.1f}" for s in seconds]
    return [name, *nanoseconds, f"{peak / parameters:.1f}", f"{extra / parameters:.1f}"]


def _written(run: Site, rounds: int) -> tuple[float, Counter[str]]:
    """Once that many have passed: the rounds so far, and their bytes by MinIO's listing and the learners' counts."""
    run.wait(lambda: min(run.versions()) >= rounds, "the rounds")
    passed = fmean(run.versions())
    written = Counter(saves=sum(progress.totals.bytes_saved for _, progress in run.channel.learners()))
    for entry in run.ledger.store.entries(""):
        if (kind := Path(entry.key).parts[0]) != "saves":  # old ones are deleted, so the listing lacks them
            written[kind] += entry.size
    return passed, written


def bucket_bytes() -> list[list[str]]:
    """Three learners with AdamW. From round 50, any 384 rounds hold three optimizer saves and eight snapshots."""
    with site(sync_every=20, fragments=4, start_learners=3, keep_versions=1000) as run:
        run.synchronizer()
        for name in "abc":
            run.learner(name, "--layers", 4, "--step-s", 0.025, "--adam")
        marks = {0: (0.0, Counter[str]())} | {rounds: _written(run, rounds) for rounds in (50, 192, 434)}
        parameters = run.ledger.genesis().layout.parameters
    rows = []
    for first, last in ((0, 192), (50, 434)):
        scale, written = parameters * (marks[last][0] - marks[first][0]), marks[last][1] - marks[first][1]
        sizes = [written[kind] / scale for kind in WRITTEN]
        rows.append([f"{first} to {last}", *(f"{size:.3f}" for size in (*sizes, sum(sizes)))])
    return rows


def main() -> None:
    names = sys.argv[1:] or [*MODELS, "bucket"]
    header = ("model", "synchronizer CPU ns", "learner CPU ns", "synchronizer bytes", "learner bytes")
    rows = [measure(name) for name in names if name != "bucket"]
    print_table("For each parameter: CPU time a round, and peak memory beyond imports and model", header, rows)
    if "bucket" in names:
        title = "Bytes written to the bucket a parameter and round, three learners"
        print_table(title, ("rounds", *WRITTEN, "all"), bucket_bytes())


if __name__ == "__main__":
    main()
