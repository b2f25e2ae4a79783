"""Nothing grows with the length of a run but its commit records."""

import gc
import threading

import psutil

from farflung.ledger.verify import verify
from farflung.transport.bus import redis_bus
from farflung_services.synchronizer import housekeeping
from support.cluster import Learner, step_until
from support.waiting import wait_until

FRAGMENTS, KEEP, SNAPSHOT_EVERY, STREAM_LENGTH = 4, 3, 5, 500


def test_everything_levels_off_over_800_rounds_with_churn(cluster, redis_server, monkeypatch):
    monkeypatch.setattr(housekeeping, "STRAYS_S", 1.0)
    monkeypatch.setattr(redis_bus, "STREAM_LENGTH", STREAM_LENGTH)
    settings = {"keep_versions": KEEP, "snapshot_every": SNAPSHOT_EVERY, "keep_saves": 2, "learner_timeout_s": 3}
    cluster.start(sync_every=1, fragments=FRAGMENTS, **settings)
    store, steady, levels = cluster.ledger.store, Learner(cluster, "steady"), []
    orphan = "contributions/0000/000000000001.dead.00000000"
    store.put(orphan, b"from a learner that died before its notice")

    def tidy():
        payloads = [e for kind in ("contributions/", "updates/", "snapshots/") for e in store.entries(kind)]
        return len(payloads) <= FRAGMENTS * (KEEP + 2 * SNAPSHOT_EVERY) * 5

    def few_savers():
        return len({entry.key.partition("@")[0] for entry in store.entries("saves/")}) <= 3

    for visit in range(1, 9):
        visitor = Learner(cluster, f"visitor-{visit}", leave_timeout_s=0)
        step_until([steady, visitor], lambda: cluster.version() * FRAGMENTS >= 100 * visit, "100 rounds")  # noqa: B023
        visitor.run.abandon() if visit % 2 else visitor.run.leave()
        if visit in (3, 8):
            del visitor
            cluster.forget_runs(but=steady.run)
            step_until([steady], few_savers, "the run to move on from the visitors' saves")
            wait_until(tidy, "clean-up")
            wait_until(lambda: sum(t.name == "farflung-listen" for t in threading.enumerate()) <= 2, "threads to end")
            gc.collect()
            levels.append((threading.active_count(), psutil.Process().num_fds(), len(gc.get_objects())))

    (threads, descriptors, objects), later = levels
    assert later[0] <= threads + 4 and later[1] <= descriptors + 8 and later[2] <= objects + 2000, levels
    assert not store.exists(orphan)
    with redis_server.client() as client:
        lengths = [client.xlen(key) for key in client.scan_iter(f"*{cluster.ledger.manifest.run}*", _type="stream")]
    assert len(lengths) == 2 and all(STREAM_LENGTH <= length <= STREAM_LENGTH + 200 for length in lengths)
    report = verify(cluster.ledger)
    assert report.problems == [] and report.commits >= 800
