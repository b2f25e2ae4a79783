"""Why a learner stopped, which checkpoint is best, and what led to the model."""

import signal

import pytest
import torch

import farflung
from cli.command import answer_here, lines
from farflung.ledger.journal.writer import JournalWriter
from farflung.schema.errors import NotFoundError, ReplacedError
from farflung.transport.redaction import scrub
from farflung_services.status.checkpoints import list_checkpoints
from farflung_services.status.past import Past
from integrations.auto.commands import PYTHON, one_learner
from support.cluster import PYTHONPATH, Learner, assert_same, small_model, step_until
from support.servers import rank_variables
from support.waiting import wait_until

LOCKSTEP = {"mode": "lockstep", "sync_every": 2, "fragments": 1}
CRASH = """
import os, time, torch, farflung
from support.cluster import small_model, train_step
model = small_model()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with farflung.join(model, optimizer) as run:
    while run.steps < 5 or os.environ.get("RANK") == "0":
        run.step(tokens=16, loss=train_step(model, optimizer, 0, run.steps))
    print("the last line of output", flush=True)
    if os.environ.get("KILL"):
        os.kill(os.getpid(), 9)
    raise torch.OutOfMemoryError(f"out of memory, with {os.environ['HF_TOKEN']}")
"""


def stops(cluster):
    return {(one.learner, one.kind): one for one in Past(cluster.ledger).events() if one.cause}


def test_each_way_to_stop_has_its_cause_and_outlasts_redis(own_redis_server, make_cluster, tmp_path):
    cluster = make_cluster(tmp_path / "run", own_redis_server.url).start(sync_every=4, learner_timeout_s=12)
    (tmp_path / "crash.py").write_text(CRASH)
    ranks = [cluster.spawn("wide", "crash.py", HF_TOKEN="open sesame", **own) for own in rank_variables(2)]
    assert [rank.wait(120) for rank in ranks] == [1, 1]
    children = {name: cluster.spawn(name, "-m", "support.script") for name in ("spot", "dead")}
    done, old = Learner(cluster, "done"), Learner(cluster, "twice")
    step_until([done, old], lambda: all(cluster.steps_of(name) for name in children), "all to train")
    wait_until(lambda: len([one for one in Past(cluster.ledger).events() if one.kind == "joined"]) == 5, "the events")
    done.run.leave()
    children["spot"].send_signal(signal.SIGTERM)
    children["dead"].kill()
    new = Learner(cluster, "twice")
    with pytest.raises(ReplacedError):
        step_until([old, new], lambda: False, "the error")
    found = wait_until(lambda: len(found := stops(cluster)) == 5 and found, "five stops")
    causes = {"wide": "crashed", "spot": "preempted", "dead": "lost", "done": "finished", "twice": "replaced"}
    assert {name: event.cause for (name, _), event in found.items()} == causes
    crash = found["wide", "left"]
    assert "rank 1, with OutOfMemoryError: out of memory, with [secret]" in crash.message
    assert "crash.py" in crash.detail and "sesame" not in crash.detail
    assert {line["cause"] for line in lines("events", "--store", cluster.store) if "cause" in line} == {
        *causes.values()
    }

    cluster.stop_synchronizers()
    own_redis_server.kill()
    own_redis_server.start()
    cluster.sync()
    wait_until(lambda: {"learner_lost", "learner_crashed"} <= {one.code for one in cluster.status().warnings}, "both")
    assert "OutOfMemoryError" in cluster.learner("wide").detail and cluster.learner("dead").state == "lost"


def test_under_run_a_kill_has_its_signal_and_the_last_output(cluster, monkeypatch, tmp_path):
    cluster.start(sync_every=4, learner_timeout_s=12)
    (tmp_path / "crash.py").write_text(CRASH)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    with one_learner(cluster, "env", "KILL=1", PYTHON, "crash.py") as learner:
        assert learner.process.wait(120) == -9
    assert "the last line of output" in learner.stdout.read_text()
    for event in wait_until(lambda: len(found := stops(cluster)) == 2 and found, "two events").values():
        assert event.cause == "crashed" and "SIGKILL" in event.message and "the last line of output" in event.detail


def test_secrets_and_terminal_codes_are_taken_out_of_a_scripts_words(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789")
    text = "\x1b[31m0123456789 redis://me:p@ss@host https://h/?a=1&X-Amz-Signature=abc hf_" + 20 * "a"
    assert scrub(text) == "[secret] redis://[secret]@host https://h/?a=1&X-Amz-Signature=[secret] [secret]"


def train(learner, steps):
    for _ in range(steps):
        learner.step()


def test_follow_evaluates_the_checkpoints_that_it_missed_and_best_names_one(cluster, tmp_path):
    learner, model = Learner(cluster.start(**LOCKSTEP), "a"), small_model(1)
    for name in ("first", "second", "third"):
        train(learner, 4)
        cluster.operator.checkpoint(name)
    train(learner, 4)
    cluster.operator.stop()
    step_until([learner], lambda: learner.run.finished, "the end")
    learner.run.leave()
    wait_until(lambda: cluster.status().state == "finished", "the last checkpoint")
    with pytest.raises(NotFoundError, match=r"farflung\.follow"):
        farflung.load(model, store=cluster.store, checkpoint="best:loss")

    second = cluster.published("second")["0.bias"]
    for metric, sign in (("loss", 1), ("accuracy", -1)):
        for version in farflung.follow(model, cluster.store):
            version.log({metric: sign * torch.dist(model[0].bias, second)})
        assert_same(model.state_dict(), cluster.published())
    listed = lines("checkpoints", "--store", cluster.store)
    assert len(listed) == 4 and all(one["metrics"].keys() == {"loss", "accuracy"} for one in listed)
    assert listed[1]["metrics"]["loss"] == 0 and set(listed[1]["best"]) == {"best:loss", "best:accuracy:max"}
    versions = listed[1]["versions"]
    assert list(farflung.load(model, store=cluster.store, checkpoint="best:accuracy:max").versions) == versions
    at_best = ("--store", cluster.store, "--checkpoint", "best:loss")
    assert answer_here("export", tmp_path / "best.pt", *at_best)["versions"] == versions
    assert answer_here("fork", tmp_path / "fork", *at_best)["tokens"] == listed[1]["tokens"]
    assert "checkpoint second" in cluster.operator.rollback("best:loss").message


def test_clean_up_never_drops_the_best_checkpoint(cluster):
    learner = Learner(cluster.start(**LOCKSTEP, checkpoint_every_tokens=32, keep_checkpoints=2), "a")
    seen = {}

    def pin_another():
        train(learner, 2)
        fresh = wait_until(lambda: cluster.ledger.control().checkpoints.keys() - seen.keys(), "a checkpoint")
        for name in fresh:
            seen[name] = len(seen)
            farflung.load(small_model(), store=cluster.store, checkpoint=name).log({"loss": seen[name]})

    for _ in range(5):
        pin_another()
    listed = list_checkpoints(cluster.ledger, Past(cluster.ledger))
    assert [one.metrics["loss"] for one in listed] == [0, 3, 4] and listed[0].best == ("best:loss",)


def test_curves_follow_the_lineage_through_a_rollback_and_a_return(cluster):
    learner, past = Learner(cluster.start(**LOCKSTEP), "a"), Past(cluster.ledger)
    writer = JournalWriter(cluster.ledger, "learner")

    def go_on(value):
        train(learner, 4)
        writer.point("branch", "a", value, cluster.ledger.head(0).work.tokens)
        writer.flush()

    def roll_back(name):
        cluster.operator.rollback(name)
        generation = cluster.ledger.control().generation
        step_until([learner], lambda: cluster.ledger.head(0).generation == generation, "the rollback")

    def curve(**options):
        return past.view(**options).curves["branch", "a"][:, 2].tolist()

    go_on(1)
    cluster.operator.checkpoint("early")
    go_on(2)
    cluster.operator.checkpoint("late")
    go_on(3)
    roll_back("early")
    go_on(4)
    assert curve() == [1, 4]
    roll_back("late")
    go_on(5)
    assert curve() == [1, 2, 5] and curve(undone=True) == [1, 2, 3, 4, 5]
    assert [line["value"] for line in lines("metrics", "--store", cluster.store) if line["name"] == "branch"] == [
        1,
        2,
        5,
    ]
