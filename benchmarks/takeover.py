"""From killing a synchronizer in mid-round, until a standby calls the round again that it then commits.

    python -m benchmarks.takeover [25M] [250M] [--no-follow]

That is the takeover less the round itself. The default is 25M; 250M needs about 10 GB of memory.
"""

import argparse
import time
from collections.abc import Callable

from benchmarks.harness import Site, print_table, site
from farflung.ledger.channel import ANNOUNCEMENTS
from farflung.schema.messages import Call, Committed, Lease

FRAGMENTS, H = 8, 8
MODELS = {
    "tiny": ("--layers", 8, "--width", 128, "--step-s", 0.1),
    "25M": ("--layers", 24, "--width", 1024, "--step-s", 0.25),
    "250M": ("--layers", 15, "--width", 4096, "--step-s", 1),
}


def leases(run: Site) -> dict[str, Lease]:
    return {lease.synchronizer: lease for _, lease in run.channel.leases()}


def measure(name: str, follow: bool) -> list[str]:
    with site(sync_every=H, fragments=FRAGMENTS) as run:
        owner = run.synchronizer("owner")
        run.synchronizer("standby", *["--follow"] * follow)
        run.learner("a", *MODELS[name])
        run.wait(lambda: min(run.versions()) >= 2 and len(leases(run)) == 2, "two versions")
        run.wait(lambda: len(leases(run)["standby"].following) == follow * FRAGMENTS // 2, "the standby to follow")
        lease, cursors = leases(run)["owner"], run.channel.bus.tail(ANNOUNCEMENTS)

        def hear(wanted: Callable[[object], bool]) -> tuple[float, object]:
            while not (found := [message for message in run.channel.listen(cursors, 1.0) if wanted(message)]):
                run.processes.check()
            return time.monotonic(), found[0]

        inherited = {view.fragment for view in lease.rounds}
        _, call = hear(lambda m: isinstance(m, Call) and m.fragment in inherited)
        owner.kill()
        killed = time.monotonic()
        run.processes.children.pop("owner").wait()
        called, again = hear(lambda m: isinstance(m, Call) and m.fragment in inherited and m.call != call.call)
        committed, _ = hear(
            lambda m: isinstance(m, Committed) and m.fragment == again.fragment and m.version > again.base
        )
        run.wait(lambda: [v.phase == "loading" for v in leases(run)["standby"].rounds] == [False] * FRAGMENTS, "all")
        holds_all = time.monotonic()
    seconds = (lease.lasts_s if follow else 2.0, called - killed, committed - killed, holds_all - killed)
    return [name, "yes" if follow else "no", *(f"{s:.2f}" for s in seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["25M"], help=", ".join(MODELS))
    parser.add_argument("--no-follow", action="store_true")
    options = parser.parse_args()
    header = ("model", "follows", "the owner's lease", "its call", "its commit", "holds all fragments, at most")
    rows = [measure(name, not options.no_follow) for name in options.models]
    print_table("Seconds from the kill until the standby takes over", header, rows)


if __name__ == "__main__":
    main()
