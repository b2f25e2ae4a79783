"""A job's agent, in this process: when it starts a script again, and when it lets the services go."""

import signal

import pytest

from farflung.integrations import auto
from farflung.schema.messages import Heartbeat, Totals
from farflung_services.launch.agent import check, learner, monitor, services
from farflung_services.launch.agent.context import JobContext
from farflung_services.launch.agent.monitor import RunMonitor
from farflung_services.launch.backends.local import Local
from farflung_services.launch.fleet import Fleet, Live
from farflung_services.launch.spec import JobSpec
from farflung_services.launch.state import Home
from farflung_services.local import supervisor
from support.cluster import Learner, in_background, step_until
from support.waiting import wait_until


@pytest.fixture
def make_context(redis_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(supervisor, "LONGEST_WAIT_S", 0.0)
    monkeypatch.setattr(auto, "has_reached", lambda *_: True)  # the scripts here stand in for ones that join
    contexts = []

    def make(cluster, **spec):
        variables = {"FARFLUNG_STORE": cluster.store, "FARFLUNG_REDIS": redis_url, "FARFLUNG_LEARNER": "a-1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        contexts.append(JobContext(JobSpec(**{"role": "learner", "stalled_after_s": 900} | spec)))
        return contexts[-1]

    yield make
    for context in contexts:
        context.signalled = True


@pytest.mark.parametrize(
    ("merged_steps", "phase", "starts", "state"),
    [(0, "", 3, "failed"), (0, learner.PREEMPTED, 3, "failed"), (1, "", 5, "finished")],
    ids=["nothing merges", "torchrun ends rank 0", "work merges"],
)
def test_crashes_are_forgiven_for_merged_work_alone(
    cluster, make_context, tmp_path, monkeypatch, merged_steps, phase, starts, state
):
    """Each start takes steps, and is old enough to look steady. The fifth would end well."""
    monkeypatch.setattr(supervisor, "STEADY_S", 0.001)
    beat = Heartbeat(
        learner="a-1",
        incarnation=1,
        serial=1,
        state="left",
        phase=phase,
        mean_step_s=1.0,
        totals=Totals(merged_steps=merged_steps),
    )
    monkeypatch.setattr(RunMonitor, "heartbeats", lambda _: [(0.0, beat)])
    command = "sh -c 'echo >>starts; echo OutOfMemoryError; [ $(wc -l <starts) -ge 5 ]'"
    report = learner.train(make_context(cluster.init(), command=command, restarts=2))
    assert (report.state, len((tmp_path / "starts").read_text())) == (state, starts)
    assert ("OutOfMemoryError" in report.detail) == (state == "failed")


def test_refused_requests_end_no_job(s3_cluster, s3_relay, make_context, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "RETRY_S", 0.0)
    monkeypatch.setattr(check, "RESTS_S", (0.0, 0.0))
    script = "sh -c 'echo >>starts; until [ -e done ]; do sleep 0.05; done'"
    context = make_context(s3_cluster.init(), command=script, stalled_after_s=1)
    s3_relay.inject(403, times=1)
    assert check.check(context).state == "passed"

    s3_relay.inject(403, times=4)
    job = in_background(learner.train, context)
    wait_until(lambda: (tmp_path / "starts").exists() or job.done(), "the script")
    s3_relay.inject(403)
    before = s3_relay.count()
    wait_until(lambda: s3_relay.count() > before + 2 or job.done(), "some refusals")
    (tmp_path / "done").touch()
    assert job.result(60) == ("finished", "the script has ended by itself")
    assert (tmp_path / "starts").read_text() == "\n"


def test_the_services_stay_until_the_end_has_its_checkpoint(cluster, make_context, monkeypatch):
    cluster.start(sync_every=2)
    trainer = Learner(cluster, "a-1")
    step_until([trainer], cluster.version, "a round")
    trainer.run.leave()
    cluster.stop_synchronizers()
    cluster.operator.stop()

    looks, told, pinned_when_cancelled = [], [], []
    context = make_context(cluster, role="services")
    monkeypatch.setattr(services, "LOOK_EVERY_S", 0.0)
    monkeypatch.setattr(context, "rest", lambda seconds, rest=context.rest: looks.append(seconds) or rest(seconds))
    monkeypatch.setattr(Local, "jobs", lambda _: {} if pinned_when_cancelled else {"services": "running"})
    monkeypatch.setattr(Local, "cancel", lambda *_: pinned_when_cancelled.append(cluster.ledger.control().checkpoints))
    agent = in_background(services._tend, context, RunMonitor(context, cluster.redis), [])
    down = in_background(Fleet(Home(cluster.store), told.append).end, {"services": Live("local", "running")})
    wait_until(lambda: (len(looks) > 3 and told) or agent.done() or down.done(), "both to wait")
    assert not agent.done() and not down.done()
    cluster.sync()
    assert (agent.result(60).state, down.result(60)) == ("finished", None)
    assert [name.partition("-")[0] for name in pinned_when_cancelled[0]] == ["end"]
