import pytest
import torch

import farflung
from farflung.schema.errors import ModelMismatchError, UsageError
from farflung_services.status.past import Past
from support.cluster import Learner, assert_same, in_background, small_model, step_until
from support.waiting import wait_until

LOCKSTEP = {"mode": "lockstep", "sync_every": 2, "fragments": 2}


def train(learner, steps):
    for _ in range(steps):
        learner.step()


def test_it_follows_by_updates_skips_what_it_missed_and_ends_with_the_final_version(s3_relay, s3_cluster):
    cluster, model = s3_cluster.start(**LOCKSTEP), small_model(7)
    versions = farflung.follow(model, cluster.store)
    first = in_background(next, versions)  # it waits for the first learner
    learner = Learner(cluster, "a")
    assert (first.result(60).versions, first.result().tokens) == ((0, 0), 0)
    train(learner, 7)
    s3_relay.requests.clear()
    s3_relay.inject(503, "GET", "updates/", times=8)
    version = next(versions)
    assert version.versions == (3, 3) and not s3_relay.count("GET", "initial/") + s3_relay.count(
        "GET", "contributions/"
    )
    assert_same(model.state_dict(), cluster.published())
    version.log({"held_out_loss": torch.tensor(0.5)})
    model[0].weight.data.zero_()  # the caller may do what it likes with the model

    cluster.operator.stop()
    step_until([learner], lambda: learner.run.finished, "the end")
    learner.run.leave()
    *_, last = versions
    assert last == farflung.load(small_model(), store=cluster.store) != version
    assert_same(model.state_dict(), learner.model.state_dict())
    assert Past(cluster.ledger).curves()["held_out_loss", "evaluator"][:, 1:].tolist() == [[version.tokens, 0.5]]


def test_it_waits_for_every_tokens_but_follows_a_rollback(cluster):
    model, learner = small_model(7), Learner(cluster.start(**LOCKSTEP), "a")
    train(learner, 3)
    cluster.operator.checkpoint("early")
    versions = farflung.follow(model, cluster.store, every_tokens=16 * 10)
    early = next(versions)
    train(learner, 2)  # newer than the checkpoint, and not yet due
    later = in_background(next, versions)
    step_until([learner], later.done, "the next version")
    assert early.tokens < 16 * 10 <= later.result().tokens
    learner.run.leave()
    cluster.operator.rollback("early")
    wait_until(lambda: all(head.rollback for head in cluster.ledger.heads()), "the rollback")
    assert next(versions).tokens == early.tokens
    assert_same(model.state_dict(), cluster.published("early"))


def test_a_wrong_model_or_interval_is_refused(cluster):
    Learner(cluster.init(), "a")
    with pytest.raises(UsageError, match="every_tokens"):
        farflung.follow(small_model(), cluster.store, every_tokens=0)
    with pytest.raises(ModelMismatchError, match=r"'2\.weight'"):
        next(farflung.follow(small_model()[:2], cluster.store))
