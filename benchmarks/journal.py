"""How long a month's run of a million commits takes to open, from a cold start: `python -m benchmarks.journal`.

The run is made up, in a directory, with a page of the journal for every minute. The objects that opening it must not
read are empty. Every request to the store is delayed, as a bucket's would be.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from farflung.ledger.journal.curves import SUMMARY_POINTS, as_series
from farflung.ledger.journal.writer import BATCH_POINTS
from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.journal import FAN_OUT, Batch, Event, Page, Summary, page_key
from farflung.schema.wire import pack
from farflung.transport.urls import open_store
from farflung_services.status.observer import Observer
from farflung_services.status.past import Past
from farflung_services.status.view import build_status
from support.servers import RedisServer
from support.staged import StagedRun

PAGES, PAGE_S, FRAGMENTS, VERSIONS, WHOLE = 30 * 24 * 60 + 63, 60, 16, 62_500, 64
NAMES = ("loss", "tokens_per_s", "useful", "bytes_up_per_s", "bytes_down_per_s", "grad_norm")


def page(level: int, number: int, sources: list[str], start: float) -> bytes:
    began, ended = (start + PAGE_S * FAN_OUT**level * n for n in (number - 1, number))
    times = np.linspace(began, ended, SUMMARY_POINTS if level else BATCH_POINTS)
    rows = np.stack([times, (times - start) * 1e6, np.random.rand(len(times))], axis=1)
    series = as_series({(name, source): rows for name in NAMES for source in sources})
    events = [Event(time=at, kind="lost", message="a learner went silent") for at in np.arange(began, ended, 3600)]
    if level:
        return pack(Summary(began=began, ended=ended, series=series, events=events, all_events=len(events)))
    batch = Batch(writer="1" * 8, serial=number, role="synchronizer", time=ended, series=series)
    return pack(Page(nonce="1" * 8, time=ended, batches=(batch,)))


def make_up(folder: Path, redis: str, learners: list[str]) -> None:
    run, start = StagedRun(str(folder), redis, FRAGMENTS), time.time() - PAGES * PAGE_S
    run.join(*learners)
    for index in range(FRAGMENTS):
        run.commit(index, learners)
        empty = folder / keys.commit(index, 2)
        empty.touch()
        for version in range(3, VERSIONS - WHOLE + 1):
            (folder / keys.commit(index, version)).hardlink_to(empty)
        run.heads[index] = run.heads[index].model_copy(update={"version": VERSIONS - WHOLE})
        for _ in range(WHOLE):
            run.commit(index, learners)
    for level in range(6):
        for number in range(1, (count := PAGES // FAN_OUT**level) + 1):
            path = folder / page_key(run.ledger.manifest.run, level, number)
            path.parent.mkdir(parents=True, exist_ok=True)
            needed = level > 2 or number > count - 2 * WHOLE
            path.write_bytes(page(level, number, ["run", *learners], start) if needed else b"")


def delayed(folder: Path, delay_s: float) -> Ledger:
    store = open_store(folder)
    retry = store._retry
    store._retry = lambda attempt: time.sleep(delay_s) or retry(attempt)
    return Ledger(store)


def timed(work: Callable[[], object]) -> tuple[float, object]:
    began, result = time.perf_counter(), work()
    return time.perf_counter() - began, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", type=int, default=16)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name, RedisServer() as redis, ThreadPoolExecutor(2) as pool:
        make_up(folder := Path(name), redis.url, [f"learner-{number}" for number in range(options.learners)])
        for delay_ms in (0, 20):
            ledger = delayed(folder, delay_ms / 1000)
            reads = (lambda: build_status(Observer(ledger, None).observe()), Past(ledger).view)  # noqa: B023
            (status_s, status), (view_s, view) = pool.map(timed, reads)  # side by side, as the dashboard asks
            times = view.curves["loss", "run"][:, 0]
            days = f"{len(times)} points over {(times[-1] - times[0]) / 86400:.0f} days"
            rows.append(
                (delay_ms, f"{status.rounds:,}", f"{status_s:.2f} s", f"{view_s:.2f} s", len(view.curves), days)
            )
    print_table("Opening a month's run", ("ms a request", "commits", "status", "journal", "curves", "each"), rows)


if __name__ == "__main__":
    main()
