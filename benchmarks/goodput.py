"""Goodput and effective H on the 25M workload: three learners, H 20, four fragments, steps of 100 ms.

    python -m benchmarks.goodput [--no-peers] [--only TEXT]

torchft listens on every interface, so everything runs in a network namespace that has loopback alone.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from types import SimpleNamespace

from benchmarks.harness import Participation, Processes, goodput, isolate, participation, print_table, processes, site
from support.servers import free_port
from support.waiting import wait_until

H, FRAGMENTS = 20, 4
WARM_UP, VERSIONS = 2, 16
EVEN, UNEVEN = (0.1, 0.1, 0.1), (0.1, 0.1, 0.2)
PEER = (sys.executable, "-m", "benchmarks.peers.learners")


Result = list[Participation]


def farflung(speeds: Sequence[float], synchronizers: int = 1, **settings: object) -> Result:
    with site(sync_every=H, fragments=FRAGMENTS, start_learners=3, **settings) as run:
        for number in range(synchronizers):
            run.synchronizer(f"sync-{number}")
        for number, step_s in enumerate(speeds):
            run.learner(f"l{number}", "--step-s", step_s)
        last = WARM_UP + VERSIONS
        run.wait(lambda: min(run.versions()) >= last, "the rounds")
        commits = [commit for commit in run.stop() if WARM_UP <= commit.version <= last]
        return [participation(f"l{n}", run.processes.report(f"l{n}"), commits) for n in range(3)]


def _start_peers(children: Processes, role: str, speeds: Sequence[float], *flags: object) -> list[subprocess.Popen]:
    return [
        children.start(
            f"l{n}", *PEER, role, "--seed", n, "--step-s", s, "--report", children.folder / f"l{n}.json", *flags
        )
        for n, s in enumerate(speeds)
    ]


def torchft(speeds: Sequence[float]) -> Result:
    steps, address = H * (WARM_UP + VERSIONS // 2), f"http://127.0.0.1:{free_port()}"
    with processes({"GLOO_SOCKET_IFNAME": "lo"}) as children:
        ready = children.folder / "lighthouse.json"
        children.start("lighthouse", *PEER, "lighthouse", "--lighthouse", address, "--report", ready)
        wait_until(lambda: children.check() or ready.exists(), "the lighthouse")
        for child in _start_peers(children, "torchft", speeds, "--lighthouse", address, "--steps", steps):
            child.wait(600)
        children.check()
        reports = [children.report(f"l{n}") for n in range(3)]
    intervals = reports[0]["rounds"] / FRAGMENTS
    delay = H // FRAGMENTS - 1  # steps that it takes in flight, and overwrites
    spans = [(report, report["began"][H * WARM_UP], report["began"][-H]) for report in reports]
    return [Participation(goodput(*span), steps / intervals, 1.0, 1 - delay / H) for span in spans]


def gradientmail(speeds: Sequence[float]) -> Result:
    with site() as run:
        children = run.processes
        children.start("syncer", *PEER, "gradientmail-syncer", "--seed", 9, "--report", children.folder / "syncer.json")
        _start_peers(children, "gradientmail", speeds)

        def enough() -> bool:
            return (children.folder / "l0.json").exists() and len(children.report("l0")["records"]) >= FRAGMENTS * 5

        run.wait(enough, "its rounds")
        reports = [children.report(f"l{n}") for n in range(3)]
    learners = []
    for number, report in enumerate(reports):
        records = report["records"][FRAGMENTS:]
        commits = [
            SimpleNamespace(
                **record | {"merged": [SimpleNamespace(learner=n, steps=s) for n, s in record["merged"].items()]}
            )
            for record in records
        ]
        learners.append(participation(f"l{number}", report, commits))
    return learners


def row(name: str, speeds: Sequence[float], result: Result) -> list[str]:
    fast = [learner for learner, step_s in zip(result, speeds, strict=True) if step_s == speeds[0]]
    return [
        name,
        "equal" if speeds == EVEN else "one at half",
        f"{min(learner.goodput for learner in fast):.1%}",
        f"{max(learner.effective_h for learner in fast):.1f}",
        f"{min(learner.in_rounds for learner in result):.0%}",
        f"{fmean(learner.committed for learner in result):.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only", default="", help="run the systems whose name ends in this")
    options = parser.parse_args()
    if not options.no_peers:
        isolate("benchmarks.goodput")
    systems = {"Farflung": farflung} | ({} if options.no_peers else {"torchft": torchft, "GradientMail": gradientmail})
    cases = [(name, speeds, run) for speeds in (EVEN, UNEVEN) for name, run in systems.items()]
    cases += [(f"Farflung, {c}", EVEN, partial(farflung, upload_codec=c, download_codec=c)) for c in ("int4", "dz0.9")]
    cases.append(("Farflung, two synchronizers", EVEN, partial(farflung, synchronizers=2)))
    rows = []
    for name, speeds, run in cases:
        if name.endswith(options.only):
            rows.append(row(name, speeds, run(speeds)))
            print(*rows[-1], sep="  ", file=sys.stderr)
    header = ("system", "speeds", "goodput", "effective H", "in rounds", "steps committed")
    print_table("The 25M workload; the worst of the full-speed learners", header, rows)


if __name__ == "__main__":
    main()
