"""What a synchronizer notes in the journal, on the harness."""

from contextlib import ExitStack

import pytest

from farflung.schema.errors import UnavailableError
from farflung_services.status.past import Past
from protocol.coordinator.stage import STEP_S, TOKENS_PER_STEP, Stage


@pytest.fixture
def stage():
    with ExitStack() as cleanup:
        yield Stage(cleanup, learner_timeout_s=3)


def past(stage):
    return Past(stage.world.ledger, parallel=False)


def test_a_night_of_faults_is_told_once(stage):
    stage.join("a")
    b = stage.join("b")
    stage.run(8)
    b.process.kill()
    stage.run(8)
    stage.restart()
    stage.run(8)
    stage.join("c", fault="not finite")
    stage.run(12)

    def refuse(request):
        if request.service == "store":
            raise UnavailableError("no route to the store")

    stage.link.before.append(refuse)
    stage.run(12)
    stage.link.before.remove(refuse)
    stage.run(12)
    stage.admin("set", settings={"quorum": 2})
    stage.world.broker.flush()
    events = past(stage).events()
    told = sorted((event.kind, event.learner or "") for event in events if event.kind != "takeover")
    assert told == [
        *(("joined", "a"), ("joined", "b"), ("joined", "c"), ("lost", "b"), ("outage", ""), ("quarantined", "c")),
        *(("recovered", ""), *[("rejected", "c")] * 3, ("setting", ""), ("started", "")),
    ]
    assert any("took over fragment 0" in event.message for event in events)


def test_the_curves_cover_the_run_and_each_learner(stage):
    stage.join("a")
    stage.join("run", step_s=2 * STEP_S)
    stage.run(60)
    curves = past(stage).curves()
    speeds = {source: rows[-1, 2] for (name, source), rows in curves.items() if name == "tokens_per_s"}
    full = TOKENS_PER_STEP / STEP_S
    assert speeds == pytest.approx({"a": full, "run (learner)": full / 2, "run": 1.5 * full}, rel=0.01)
    times, tokens, useful = curves["useful", "run"].T
    assert times[-1] - times[0] > 50 and tokens[-1] > 50 * 1.5 * full and useful[-1] == 1
    moved = [curves[name, "a"][:, 2].mean() * 60 for name in ("bytes_up_per_s", "bytes_down_per_s")]
    assert moved == pytest.approx([sum(merge.update.size for merge in stage.merges)] * 2, rel=0.25)
