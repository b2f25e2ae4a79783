"""How long GET /v1/status takes with 200 learners, after a short history and after a long one.

    python benchmarks/status_latency.py [--s3]

It needs redis-server on PATH, and minio for --s3. The admin service is a real process; the run is staged records
and heartbeats, and goes on committing during the measurement. All but the last 100 records of the history name one
learner, to keep the store small.
"""

import argparse
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from farflung.schema import keys
from farflung.schema.messages import Notice
from farflung.schema.wire import pack
from support.servers import MinioServer, RedisServer, free_port
from support.staged import StagedRun
from support.waiting import wait_until

FULL_RECORDS = 100
REQUESTS_PER_COMMIT = 5
BATCH = 1000


def stage(store: str, redis: str, names: list[str], fragments: int, commits: int) -> StagedRun:
    run = StagedRun(store, redis, fragments, learner_timeout_s=86400)
    notice = Notice(fragment=0, base=0, serial=1, call=1, steps=24, tokens=1000, nonce="0" * 16, hash="0" * 32)
    run.join(*names, region="eu-west-1", notices=(notice,))
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, commits, BATCH):
            batch = [
                run.next_commit(index % fragments, names if index >= commits - FULL_RECORDS else names[:1])
                for index in range(start, min(commits, start + BATCH))
            ]
            list(pool.map(lambda c: run.ledger.store.put(keys.commit(c.fragment, c.version), pack(c)), batch))
    return run


def measure(run: StagedRun, redis: str, names: list[str], requests: int) -> list[float]:
    """Milliseconds for each request. The first finds the service's cache empty."""
    port, token = free_port(), secrets.token_hex(16)
    command = [sys.executable, "-m", "farflung_services.cli", "admin", f"--port={port}"]
    environment = os.environ | {"FARFLUNG_STORE": run.store, "FARFLUNG_REDIS": redis, "FARFLUNG_ADMIN_TOKEN": token}
    with ExitStack() as stack:
        service = stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
        stack.callback(service.kill)
        api = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        stack.enter_context(api).headers["Authorization"] = f"Bearer {token}"

        def serving() -> bool:
            try:
                return api.get("/healthz").is_success
            except httpx.ConnectError:
                return False

        wait_until(serving, "the admin service")
        times = []
        for number in range(requests + 1):
            if number % REQUESTS_PER_COMMIT == 0:
                run.commit(number // REQUESTS_PER_COMMIT % len(run.heads), names)
            started = time.perf_counter()
            reply = api.get("/v1/status")
            times.append(1000 * (time.perf_counter() - started))
            status = reply.raise_for_status().json()
            assert (status["eligible"], status["rounds"]) == (len(names), sum(head.version for head in run.heads))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--learners", type=int, default=200)
    parser.add_argument("--fragments", type=int, default=16)
    parser.add_argument("--commits", type=int, nargs="+", default=[100, 100_000])
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--s3", action="store_true", help="keep the run in MinIO, not in a directory")
    options = parser.parse_args()
    names = [f"learner-{number:03d}" for number in range(options.learners)]
    print(f"{options.learners} learners, {options.fragments} fragments, {options.requests} requests, one at a time")
    print("| store | commits | first request | median | 99th percentile | slowest |\n" + "| --- " * 6 + "|")
    for commits in options.commits:
        with ExitStack() as stack:
            redis, store = stack.enter_context(RedisServer()).url, stack.enter_context(tempfile.TemporaryDirectory())
            if options.s3:
                minio = stack.enter_context(MinioServer())
                os.environ.update(minio.env, FARFLUNG_S3_ENDPOINT=minio.endpoint, FARFLUNG_S3_PROFILE="")
                store = minio.new_store_url()
            run = stage(store, redis, names, options.fragments, commits)
            first, *times = measure(run, redis, names, options.requests)
        figures = (first, statistics.median(times), statistics.quantiles(times, n=100)[-1], max(times))
        cells = ["MinIO" if options.s3 else "directory", f"{commits:,}", *(f"{ms:.1f} ms" for ms in figures)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
