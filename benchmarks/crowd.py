"""How a synchronizer's time and memory grow with the number of learners.

    python -m benchmarks.crowd

The learners are light clients in one process. They speak the real protocol and upload real contributions, but train
nothing and download nothing.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

import farflung
from benchmarks.harness import Site, peak_bytes, print_table, site
from farflung.core import keys
from farflung.core.messages import Call, Notice, Progress
from farflung.ledger.channel import ANNOUNCEMENTS
from farflung.numerics.changes import encode

WIDTH, H, ROUNDS = 2048, 4, 4


class Crowd:
    def __init__(self, run: Site, size: int) -> None:
        self._run, self._channel, self._names = run, run.channel, [f"l{number}" for number in range(size)]
        self._cursors = self._channel.bus.tail(ANNOUNCEMENTS)
        self._payload = encode(1e-3 * torch.randn(WIDTH * WIDTH), "int4")
        self._serial = self._steps = 0

    def _beat(self, name: str, *notices: Notice) -> None:
        counts = {"serial": self._serial, "steps": self._steps, "tokens": self._steps, "step_s": 1.0}
        self._channel.report(
            Progress(learner=name, incarnation=1, state="active", notices=notices, **counts), post=True
        )

    def _answer(self, name: str, call: Call) -> None:
        token = self._run.ledger.runtime.token()
        stored = self._run.ledger.put(keys.contribution(0, call.base, name, token), self._payload)
        counts = {"serial": self._serial, "steps": H, "tokens": H, "hash": stored.hash, "size": stored.size}
        self._beat(name, Notice(fragment=0, base=call.base, call=call.call, token=token, **counts))

    def round(self, base: int) -> None:
        calls: list[Call] = []
        while not calls:
            self._serial, self._steps = self._serial + 1, self._steps + 1
            for name in self._names:
                self._beat(name)
            time.sleep(0.2)
            calls = [m for m in self._channel.listen(self._cursors, 0.1) if isinstance(m, Call) and m.base == base]
        self._serial += 1
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: self._answer(name, calls[-1]), self._names))
        self._run.wait(lambda: self._run.versions()[0] > base, "a commit")


def measure(size: int) -> list[object]:
    with site(sync_every=H, fragments=1, quorum=size, learner_timeout_s=600) as run:
        model = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        farflung.join(model, store=run.ledger.store.url, redis=run.redis.url, name="founder").leave()
        synchronizer = psutil.Process(run.synchronizer().pid)
        run.wait(
            lambda: any(view.phase == "training" for _, lease in run.channel.leases() for view in lease.rounds), "it"
        )
        crowd, at_rest = Crowd(run, size), synchronizer.memory_info().rss
        crowd.round(0)
        before = sum(synchronizer.cpu_times()[:2])
        for base in range(1, ROUNDS + 1):
            crowd.round(base)
        seconds = (sum(synchronizer.cpu_times()[:2]) - before) / ROUNDS
        merged, peak = run.ledger.head(0).merged, peak_bytes(synchronizer.pid) - at_rest
    sent = sum(entry.stored.size for entry in merged)
    return [len(merged), f"{seconds:.2f}", f"{1e3 * seconds / size:.1f}", f"{sent / 1e6:.0f}", f"{peak / 1e6:.0f}"]


if __name__ == "__main__":
    header = ("learners", "CPU s a round", "CPU ms a contribution", "contributions, MB", "peak memory over rest, MB")
    print_table("One synchronizer and a fragment of 4M parameters", header, [measure(size) for size in (3, 30, 200)])
