"""Background workers and job queues."""

import logging
import threading

from farflung.transport.runtime import Jobs, Outage, Runtime
from support.waiting import wait_until

NEVER_S = 3600.0


def test_a_wake_during_a_turn_is_not_lost():
    turns, woken = [], threading.Event()

    def turn():
        turns.append(threading.current_thread())
        woken.wait()
        return NEVER_S

    worker = Runtime().spawn("test", turn)
    wait_until(lambda: turns, "the first turn")
    worker.wake()
    woken.set()
    wait_until(lambda: len(turns) == 2, "the second turn")
    worker.stop(wait_s=60)
    assert not turns[0].is_alive()


def test_a_worker_outlives_an_error_and_logs_it(caplog):
    turns = []

    def turn():
        turns.append(None)
        return NEVER_S / (len(turns) - 1)

    worker = Runtime().spawn("test", turn)
    wait_until(lambda: worker.wake() or len(turns) > 1, "a turn after the error")
    worker.stop(wait_s=60)
    assert "ZeroDivisionError" in caplog.text


def test_jobs_run_in_order_and_errors_go_to_the_handler():
    done, errors = [], []
    jobs = Jobs(Runtime(), "test", 1, errors.append)
    for job in (lambda: done.append(1), lambda: 1 / 0, lambda: done.append(2)):
        jobs.submit(job)
    wait_until(lambda: len(done) == 2, "the jobs")
    jobs.stop(wait_s=60)
    assert (done, [type(error) for error in errors]) == ([1, 2], [ZeroDivisionError])


def test_jobs_run_side_by_side():
    barrier, done = threading.Barrier(3, timeout=60), []
    jobs = Jobs(Runtime(), "test", 3, done.append)
    for _ in range(3):
        jobs.submit(lambda: done.append(barrier.wait()))
    wait_until(lambda: len(done) == 3, "the jobs")
    jobs.stop(wait_s=60)
    assert set(done) == {0, 1, 2}


def test_an_outage_is_logged_at_its_start_and_its_end_only(caplog):
    outage = Outage(logging.getLogger("test"), "Redis", "Training goes on")
    outage.worked()
    outage.failed("down")
    outage.failed("still down")
    assert outage.problem == "still down"
    outage.worked()
    outage.worked()
    assert caplog.messages == ["down. Training goes on", "Redis is back"]
