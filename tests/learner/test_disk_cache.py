"""A learner that restarts with its disk downloads what it missed, and one with a bad disk only downloads more."""

import os
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn

from farflung.learner import disk_cache
from support.cluster import Learner, assert_same, step_until
from support.waiting import wait_until


@pytest.fixture
def cluster(s3_relay, s3_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("FARFLUNG_CACHE", str(tmp_path / "disk"))
    monkeypatch.setattr(disk_cache, "UPDATES_KEPT", 4)
    return s3_cluster.start(sync_every=2, fragments=2)


def wide():
    return nn.Sequential(nn.Linear(8, 12_000), nn.Tanh(), nn.Linear(12_000, 4))


def files(pattern):
    return sorted(Path(os.environ["FARFLUNG_CACHE"]).glob(f"*/*-a@/{pattern}"))


def stop_after_some_rounds(cluster):
    learner = Learner(cluster, "a", wide())
    step_until([learner], lambda: cluster.version() >= 6, "rounds")
    learner.run.leave()
    return learner


def rejoin(cluster, relay):
    """The learner, and the kinds of large object that it downloaded."""
    cluster.stop_synchronizers()
    relay.requests.clear()
    learner = Learner(cluster, "a", wide())
    got = [request.path for request in relay.requests if request.method == "GET" and "list-type" not in request.path]
    assert_same(learner.model.state_dict(), cluster.published())
    return learner, {kind: sum(kind in path for path in got) for kind in ("updates/", ".values", "fragment-", ".part-")}


def test_a_restart_downloads_only_the_updates_that_it_missed(cluster, s3_relay):
    first = stop_after_some_rounds(cluster)
    wait_until(lambda: len(files("*.update")) <= 2 * 4 and len(files("*.values")) == 2, "the updates to be added up")
    held = sum(max(int(path.name[:12]) for path in files(f"*.{index:04d}.*")) for index in range(2))
    other = Learner(cluster, "b", wide())
    step_until([other], lambda: sum(head.version for head in cluster.ledger.heads()) > held + 2, "more rounds")
    other.run.abandon()
    again, got = rejoin(cluster, s3_relay)
    missed = sum(head.version for head in cluster.ledger.heads()) - held
    assert got == {"updates/": missed, ".values": 0, "fragment-": 0, ".part-": 0}
    for ours, theirs in zip(first.optimizer.state.values(), again.optimizer.state.values(), strict=True):
        torch.testing.assert_close(theirs["exp_avg_sq"], ours["exp_avg_sq"], rtol=0.07, atol=0)


def test_damaged_files_are_downloaded_again(cluster, s3_relay):
    stop_after_some_rounds(cluster)
    for path in files("*"):
        data = bytearray(path.read_bytes())
        data[-300] ^= 0x40
        path.write_bytes(data)
    again, got = rejoin(cluster, s3_relay)
    assert got[".values"] + got["fragment-"] == 2 and got[".part-"] and again.optimizer.state


def test_a_disk_that_fills_up_or_vanishes_stops_nothing(cluster, monkeypatch):
    free = iter([1000])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(next(free, 600)))
    learner = Learner(cluster, "a", wide())
    step_until([learner], lambda: cluster.version() >= 2, "rounds")
    assert not files("*")
    shutil.rmtree(os.environ["FARFLUNG_CACHE"])
    step_until([learner], lambda: cluster.version() >= 5, "more rounds")


def test_it_goes_with_the_run_or_with_age(cluster, tmp_path):
    stale = tmp_path / "disk" / f"farflung-cache-{os.getuid()}" / "of-a-run-that-crashed"
    stale.parent.mkdir(0o700, parents=True)
    stale.mkdir()
    os.utime(stale, (0, 0))
    learner = Learner(cluster, "a")
    assert files("*.values") and not stale.exists()
    cluster.operator.stop()
    step_until([learner], lambda: learner.run.finished, "the end")
    learner.run.leave()
    assert not list(stale.parent.iterdir())
