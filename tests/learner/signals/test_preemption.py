"""SIGTERM: the work is sent and the state is saved, within one deadline."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest

from farflung.learner.model.replica import Replica
from farflung.learner.signals import preemption
from farflung.ledger.saves import save_of
from farflung.schema import keys
from support.cluster import Learner
from support.servers import free_port
from support.waiting import wait_until


def preempt(cluster, kind, ranks):
    """Start a learner, signal it as torchrun or Slurm would, and wait for all its processes to end."""
    cluster.start(sync_every=100_000, fragments=2)
    torchrun = ("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}")
    child = cluster.spawn("a", *(torchrun if ranks > 1 else ()), "-m", "learner.signals.preempted", kind)
    family = [psutil.Process(child.pid)]
    try:
        cluster.wait(lambda: cluster.steps_of("a") >= 8, "some steps", timeout_s=300)
        family += family[0].children(recursive=True)
        assert len(family) >= 2 * ranks
        for process in family if ranks == 1 else family[:1]:
            process.terminate()
        child.wait(120)
        wait_until(lambda: not any(map(is_alive, family)), "the workers to end")
    finally:
        with suppress(psutil.NoSuchProcess):
            family += family[0].children(recursive=True)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert "forcefully exiting" not in cluster.log("a")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def saved_kinds(cluster):
    return {entry.key.rpartition(".")[2] for entry in cluster.ledger.store.entries(keys.saves("a"))}


def steps_sent_and_saved(cluster):
    assert cluster.state_of("a") == "left" and saved_kinds(cluster) >= {"state", "optimizer"}, cluster.log("a")
    steps = save_of(cluster.ledger, "a").steps
    assert [commit.merged[0].steps for commit in cluster.commits()] == [steps] * 2
    return steps


@pytest.mark.parametrize(("kind", "ranks"), [("plain", 2), ("early", 1), ("lightning", 2), ("transformers", 1)])
def test_a_signal_to_every_process_loses_nothing(cluster, kind, ranks):
    preempt(cluster, kind, ranks)
    steps = steps_sent_and_saved(cluster)
    if kind != "early":  # where the loader may raise, depending on where the signal finds it
        for rank in range(ranks):
            assert (cluster.folder / f"rank-{rank}.txt").read_text() == f"preempted after {steps} steps"


def test_a_rank_that_fails_after_the_signal_does_not_strand_the_leader(cluster):
    preempt(cluster, "stuck", 2)
    assert steps_sent_and_saved(cluster) == 8


def test_an_exception_after_the_signal_loses_nothing(cluster):
    learner = Learner(cluster.start(sync_every=1000, fragments=2), "a")
    with pytest.raises(RuntimeError, match="worker"), learner.run:
        learner.step()
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("DataLoader worker exited unexpectedly")
    assert steps_sent_and_saved(cluster) == 1


def test_the_scripts_handler_waits_until_the_model_is_whole(cluster, monkeypatch):
    states, adopt = [], Replica.adopt
    previous = signal.signal(signal.SIGTERM, lambda *_: states.append(cluster.state_of("a")))
    try:
        learner = Learner(cluster.start(sync_every=1000), "a")
        monkeypatch.setattr(Replica, "adopt", lambda *a, **k: signal.raise_signal(signal.SIGTERM) or adopt(*a, **k))
        learner.step()
        learner.run.leave()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert states == ["left"]


@pytest.mark.parametrize("hanging", ["", "contributions"])
def test_one_deadline_holds_when_the_store_hangs(s3_relay, s3_cluster, monkeypatch, hanging):
    monkeypatch.setattr(preemption, "DEADLINE_S", 6.0)
    learner = Learner(s3_cluster.start(sync_every=1000, fragments=4), "a")
    learner.step()
    s3_relay.inject("hang", path=hanging)
    signalled_at = time.monotonic()
    signal.raise_signal(signal.SIGTERM)
    learner.step()
    learner.run.leave()
    assert time.monotonic() - signalled_at < 6.0
    assert s3_relay.count("PUT", ".state") >= 1
    if hanging:
        assert save_of(s3_cluster.ledger, "a").steps == 2
    s3_relay.heal()


def test_the_deadline_counts_from_the_signal_though_the_main_thread_was_busy():
    others = signal.set_wakeup_fd(-1)  # an event loop of an earlier test may hold the process's only one
    watcher, done, heard_by = preemption.Preemption(time.monotonic), threading.Lock(), []
    watcher.listen()
    done.acquire()

    def signal_another_thread():
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: watcher._heard_at < float("inf"), "the listener")
            heard_by.append(time.monotonic())
        finally:
            done.release()

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # so the wait below is like a long call into C
    try:
        threading.Timer(0.1, signal_another_thread).start()
        done.acquire()
        wait_until(lambda: watcher.noticed, "the handler")
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        watcher.close()
        signal.set_wakeup_fd(others)
    assert watcher.arrived_at < heard_by[0]
    assert time.monotonic() + watcher.seconds_left() == pytest.approx(watcher.arrived_at + 25, abs=0.5)
