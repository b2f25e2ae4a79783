"""Ten minutes with a fault every ten seconds: is any surviving learner held, and is any commit lost?

    python -m benchmarks.chaos [--minutes M] [--seed S] [--follow]

Three learners of 8M parameters with steps of 100 ms, two synchronizers, MinIO and Redis, at the default settings.
"""

import argparse
import json
import random
import signal
import time
from collections import Counter
from statistics import median

from benchmarks.harness import Site, print_table, site
from farflung.ledger.verify import verify
from farflung.schema import keys
from farflung.schema.errors import FarflungError
from farflung.schema.records import Commit

EVERY_S, DOWN_S = 10.0, 4.0
LEARNERS, SYNCHRONIZERS = ("a", "b", "c"), ("s1", "s2")
FAULTS = (
    *(f"{what} a {whom}" for what in ("kill", "freeze") for whom in ("learner", "synchronizer")),
    *("kill Redis", "flush Redis", "kill MinIO", "freeze MinIO"),
)


class Storm:
    def __init__(self, run: Site, seed: int, follow: bool) -> None:
        self.run, self._random, self._follow = run, random.Random(seed), follow
        self._lives: Counter[str] = Counter()
        self.frozen: dict[str, list[float]] = {}
        """When the process behind each report was frozen."""
        self.takeovers: list[tuple[str, float, list[int]]] = []
        """What was done to a synchronizer, when, and the fragments that it owned."""
        self.seen: dict[tuple[int, int], str] = {}

    def launch(self, name: str) -> None:
        self._lives[name] += 1
        if name in SYNCHRONIZERS:
            self.run.synchronizer(name, *["--follow"] * self._follow)
        else:
            self.run.learner(name, "--layers", 8, "--report-every", 10, report=f"{name}-{self._lives[name]}")

    def watch(self, until: float) -> None:
        """Note the commits as they appear, and restart what could not start during an outage."""
        while time.time() < until:
            try:
                self.seen |= {(head.fragment, head.version): head.nonce for head in self.run.ledger.heads()}
            except FarflungError:
                continue
            for name, child in list(self.run.processes.children.items()):
                if child.poll():
                    self.launch(name)
            time.sleep(0.5)

    def strike(self, fault: str) -> None:
        run, (what, *_, whom) = self.run, fault.split()
        server = {"Redis": run.redis, "MinIO": run.minio}.get(whom)
        leases = [lease for _, lease in run.channel.leases()]
        owned = {lease.synchronizer: [view.fragment for view in lease.rounds] for lease in leases}
        name = self._random.choice(LEARNERS if whom == "learner" else [name for name in owned if owned[name]])
        victim = server.process if server else run.processes.children[name]
        if what == "flush":
            run.redis.client().flushall()
            return
        victim.send_signal(signal.SIGKILL if what == "kill" else signal.SIGSTOP)
        if whom == "synchronizer":
            copies = {index for lease in leases if lease.synchronizer != name for index in lease.following}
            peer = "follows" if copies >= set(owned[name]) else "has no copy"
            self.takeovers.append((f"{what} of a synchronizer whose peer {peer}", time.time(), owned[name]))
        elif (what, whom) == ("freeze", "learner"):
            self.frozen.setdefault(f"{name}-{self._lives[name]}", []).append(time.time())
        time.sleep(DOWN_S + (2 if whom == "synchronizer" else 0))  # so that only its peer can resume in time
        if what == "freeze":
            victim.send_signal(signal.SIGCONT)
        else:
            victim.wait()
            server.start() if server else self.launch(name)

    def holds(self) -> list[float]:
        """Every step of every learner, but for the one that it was itself frozen in, and the one that ends the run."""
        found = []
        for path in self.run.processes.folder.glob("*-*.json"):
            report, frozen = json.loads(path.read_text()), self.frozen.get(path.stem, ())
            steps = zip(report["began"], report["began"][1:], report["held"], strict=False)
            found += [held for began, ended, held in steps if not any(began - 0.1 <= at <= ended for at in frozen)]
        return found


def resumed_s(commits: list[Commit], at: float, fragments: list[int]) -> float:
    return max(min(c.time for c in commits if c.fragment == index and c.time > at) for index in fragments) - at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--follow", action="store_true", help="start the synchronizers with it")
    options = parser.parse_args()
    count, order = round(options.minutes * 60 / EVERY_S), random.Random(options.seed)
    faults = [fault for _ in range(count) for fault in order.sample(FAULTS, len(FAULTS))][:count]
    with site() as run:
        storm = Storm(run, options.seed, options.follow)
        for name in (*SYNCHRONIZERS, *LEARNERS):
            storm.launch(name)
        run.wait(lambda: min(run.versions()) >= 3, "the first rounds")
        began = time.time()
        for number, fault in enumerate(faults):
            storm.strike(fault)
            storm.watch(began + (number + 1) * EVERY_S)
        storm.watch(time.time() + EVERY_S)
        commits, report = run.stop(), verify(run.ledger)
        tokens = {(commit.fragment, commit.version): commit.nonce for commit in commits}
        lost = [keys.commit(*place) for place, nonce in storm.seen.items() if tokens.get(place) != nonce]
        holds = storm.holds()
    rows: list[tuple[str, object]] = [
        ("faults", len(faults)),
        ("steps of surviving learners", f"{len(holds):,}"),
        ("longest hold of a step, s", f"{max(holds):.3f}"),
        ("commits", len(commits)),
        ("commits seen during the run and gone at its end", len(lost)),
        ("problems that `verify` finds", report.problems or 0),
    ]
    for kind in sorted({what for what, _, _ in storm.takeovers}):
        gaps = [resumed_s(commits, at, fragments) for what, at, fragments in storm.takeovers if what == kind]
        rows.append(
            (
                f"{kind}, to the next commit: times, median, worst",
                f"{len(gaps)}, {median(gaps):.1f} s, {max(gaps):.1f} s",
            )
        )
    print_table(f"{options.minutes:g} minutes of faults", ("measure", "figure"), rows)


if __name__ == "__main__":
    main()
