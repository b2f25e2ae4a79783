from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from farflung.ledger.journal.writer import JournalWriter
from farflung.ledger.ledger import Ledger
from farflung.schema.control import AdminAction
from farflung.schema.messages import ActionRecorded
from farflung.schema.wire import unpack
from farflung_services.admin.access import MAX_BODY_BYTES
from farflung_services.admin.probes import probe_app
from farflung_services.admin.server import Server
from farflung_services.status.metrics import MOST_LEARNERS
from support.staged import StagedRun

JSON = {"Content-Type": "application/json"}
OPEN = ("/", "/docs", "/openapi.json", "/healthz", "/readyz", "/assets/app.js")


def ref(run: StagedRun):
    return Ledger.open(run.store).control()


def samples(api: httpx.Client) -> dict[tuple[str, ...], float]:
    families = text_string_to_metric_families(api.get("/metrics").raise_for_status().text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def guarded_routes(api: httpx.Client) -> list[tuple[str, str]]:
    paths = api.get("/openapi.json").json()["paths"]
    return [(m.upper(), path.format(name="eu-1")) for path in paths for m in paths[path] if path not in OPEN]


def test_the_reading_routes_agree(api):
    status = api.get("/v1/status").json()
    assert api.get("/v1/learners").json() == status["learners"]
    assert api.get("/v1/learners/us-2").json() == status["learners"][1]
    assert api.get("/v1/quorum").json().items() <= status.items()
    rounds = api.get("/v1/rounds").json()
    assert [(one["fragment"], one["hash"]) for one in rounds] == [(f["index"], f["hash"]) for f in status["fragments"]]
    assert rounds[0]["merged"][0] == {
        "learner": "eu-1",
        "steps": 24,
        "tokens": 1000,
        "share": 0.5,
        "bytes": 500,
        "guarded": "",
        "age": 0,
    }


def test_rounds_page_back_through_a_fragment(run, api):
    for _ in range(4):
        run.commit(1, ["eu-1"])
    assert [one["version"] for one in api.get("/v1/rounds?fragment=1&limit=2").json()] == [4, 5]
    assert [one["version"] for one in api.get("/v1/rounds?fragment=1&before=4").json()] == [1, 2, 3]
    assert api.get("/v1/rounds?fragment=2").status_code == 404
    assert api.get("/v1/rounds?before=4").status_code == 422


def test_a_learner_that_left_long_ago_can_still_be_looked_up(run, api):
    run.ledger.claim("ancient")
    assert api.get("/v1/learners/ancient").json()["state"] == "unknown"


@pytest.mark.parametrize(
    ("method", "path", "body", "holds"),
    [
        ("POST", "/v1/learners/eu-1/pause", None, lambda control: control.paused == ("eu-1",)),
        ("PUT", "/v1/learners/eu-1/weight", {"weight": 2}, lambda control: control.weights == {"eu-1": 2}),
        ("PATCH", "/v1/settings", {"grace": 3, "outer_lr": 0.25}, lambda control: control.settings.outer_lr == 0.25),
        ("POST", "/v1/checkpoints", {"name": "now"}, lambda control: control.checkpoints["now"].versions == (1, 1)),
        ("POST", "/v1/stop", None, lambda control: control.end.reason == "stopped"),
    ],
)
def test_an_action_is_durable_announced_audited_and_harmless_to_repeat(run, api, method, path, body, holds):
    first = api.request(method, path, json=body).raise_for_status().json()
    assert holds(ref(run))
    assert unpack(run.bus.sent[0], ActionRecorded).position == first["position"]
    again = api.request(method, path, json=body).raise_for_status().json()
    assert (first["changed"], again["changed"], again["position"]) == (True, False, first["position"])
    assert [entry["author"] for entry in api.get("/v1/audit").json()] == ["admin service", "staged"]


def test_resume_lifts_a_quarantine(run, api):
    run.ledger.record_action(AdminAction(action="quarantine", name="eu-1", reason="diverged"), "sync")
    api.post("/v1/learners/eu-1/resume").raise_for_status()
    assert not ref(run).holds("eu-1")


def test_rollback_needs_a_pinned_checkpoint(run, api):
    api.post("/v1/checkpoints", json={"name": "good"}).raise_for_status()
    position = api.post("/v1/rollback", json={"name": "good"}).json()["position"]
    assert ref(run).generation == position
    assert api.post("/v1/checkpoints", json={"name": "too-soon"}).status_code == 409
    api.delete("/v1/checkpoints/good").raise_for_status()
    assert api.post("/v1/rollback", json={"name": "good"}).status_code == 404
    assert [entry["action"] for entry in api.get(f"/v1/audit?before={position}&limit=1").json()] == ["checkpoint"]


def test_concurrent_actions_on_two_replicas_are_all_kept(run, serve):
    replicas, names = [serve(run), serve(run)], [f"learner-{number:02d}" for number in range(16)]
    run.join(*names)
    with ThreadPoolExecutor(len(names)) as pool:
        replies = pool.map(lambda n: replicas[n % 2].post(f"/v1/learners/{names[n]}/pause"), range(len(names)))
        assert [reply.status_code for reply in replies] == [200] * len(names)
    assert ref(run).paused == tuple(names)
    for replica in replicas:
        assert sum(one["state"] == "paused" for one in replica.get("/v1/learners").json()) == len(names)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/learners/eu-1/pause", None),
        ("PUT", "/v1/learners/eu-1/weight", {"weight": 0}),
        ("PATCH", "/v1/settings", {"quorum": 3}),
    ],
)
def test_making_the_quorum_unreachable_succeeds_with_a_warning(api, method, path, body):
    (warning,) = api.request(method, path, json=body).raise_for_status().json()["warnings"]
    assert "unreachable" in warning
    assert api.patch("/v1/settings", json={"quorum": 1}).json()["warnings"] == []


@pytest.mark.parametrize("name", ["nobody", "%3Cb%3Ebold", "it's%22", "a%2Fb", "%00", "x" * 300])
def test_an_unknown_learner_gets_404(run, api, name):
    assert api.get(f"/v1/learners/{name}").status_code == 404
    assert api.post(f"/v1/learners/{name}/pause").status_code == 404
    assert api.put(f"/v1/learners/{name}/weight", json={"weight": 1}).status_code == 404
    assert ref(run).position == 1


@pytest.mark.parametrize("weight", ["-1", "NaN", "Infinity", "1e999", '"2"', "true", "null", "9" * 400])
def test_an_impossible_weight_gets_422(run, api, weight):
    reply = api.put("/v1/learners/eu-1/weight", content=f'{{"weight": {weight}}}', headers=JSON)
    assert (reply.status_code, ref(run).weights) == (422, {})
    assert "weight" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ('{"quorum": 1, "merge": "mean"}', "merge cannot change"),
        ('{"quorom": 1}', "did you mean 'quorum'"),
        ('{"outer_lr": NaN}', "above 0, up to 10"),
        ('{"quorum": [1]}', "a whole number"),
        ('{"\\ud800": "\\ud800"}', "unknown setting"),
        ("{", "JSON"),
    ],
)
def test_a_wrong_setting_is_refused_by_name_and_changes_nothing(run, api, body, told):
    reply = api.patch("/v1/settings", content=body, headers=JSON)
    assert (reply.status_code, ref(run).position) == (422, 1)
    assert told in reply.json()["detail"]


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_gets_413(run, api, chunked):
    body = b'{"quorum": 1}' + b" " * MAX_BODY_BYTES
    reply = api.patch("/v1/settings", content=iter([body[:100], body[100:]]) if chunked else body, headers=JSON)
    assert (reply.status_code, ref(run).position) == (413, 1)


def test_data_and_changes_need_a_token_and_viewers_cannot_change(run, api):
    routes = guarded_routes(api)
    assert {("GET", "/metrics"), ("POST", "/v1/stop")} <= set(routes)
    del api.headers["Authorization"]
    for method, path in routes:
        assert api.request(method, path, content="{", headers=JSON).status_code == 401
        for wrong in (b"Bearer admin-secre", b"Bearer", b"Basic admin-secret", "Bearer é".encode()):
            assert api.request(method, path, headers={"Authorization": wrong}).status_code == 401
        as_viewer = api.request(method, path, headers={"Authorization": "Bearer viewer-secret"})
        assert as_viewer.status_code == (200 if method == "GET" else 403)
    assert ref(run).position == 1


def test_open_pages_hold_no_run_data_and_name_no_other_host(run, api):
    del api.headers["Authorization"]
    for path in OPEN:
        reply = api.get(path).raise_for_status()
        assert not any(secret in reply.text for secret in ("eu-1", run.run, run.store, "secret", "https://"))
        assert "default-src 'self'" in reply.headers["Content-Security-Policy"]


def test_metrics_have_series_for_each_learner_up_to_a_bound(run, api):
    run.beat("us-2", loss=1.5)
    before = samples(api)
    assert (before["farflung_learners", "active"], before["farflung_fragment_version", "1"]) == (2, 1)
    assert (before["farflung_rounds_total",], before["farflung_run_state", "running"]) == (2, 1)
    assert (before["farflung_learner_loss", "eu-1"], before["farflung_learner_loss", "us-2"]) == (2.5, 1.5)
    assert (before["farflung_learner_sent_bytes", "eu-1"], before["farflung_learner_bytes", "up"]) == (5000, 10000)
    for number in range(MOST_LEARNERS):
        run.beat(f"spot-{number}")
    full = samples(api)
    for number in range(50):
        run.beat(f"more-{number}")
    run.beat("gone", state="left")
    api.post("/v1/learners/us-2/pause").raise_for_status()
    after = samples(api)
    assert len(after) <= len(full)
    assert (after["farflung_omitted_learners",], after["farflung_learner_active", "us-2"]) == (52, 0)
    assert ("farflung_learner_active", "gone") not in after


def test_a_finished_run_says_so_and_says_what_reopens_it(run, api):
    api.post("/v1/checkpoints", json={"name": "good"}).raise_for_status()
    run.finish()
    pause, stop = api.post("/v1/learners/eu-1/pause"), api.post("/v1/stop").json()
    assert (pause.status_code, ref(run).paused) == (409, ())
    assert "has finished" in pause.json()["detail"]
    assert (stop["changed"], stop["message"]) == (False, "the run had already finished")
    assert "has finished" in api.put("/v1/learners/eu-1/weight", json={"weight": 2}).json()["warnings"][0]
    assert "reopens the finished run" in api.patch("/v1/settings", json={"total_tokens": 10**9}).json()["message"]
    api.post("/v1/stop").raise_for_status()
    assert "reopens the run, which was stopping" in api.post("/v1/rollback", json={"name": "good"}).json()["message"]


@pytest.mark.parametrize("path", ["/v1/checkpoints", "/v1/rollback"])
def test_a_wrong_name_is_refused_in_words(api, path):
    reply = api.post(path, json={"name": "before decay"})
    assert reply.status_code == 422
    assert reply.json()["detail"].startswith("'before decay' cannot be a checkpoint name: use 1 to 63 letters")


def test_curves_and_events_by_span_and_by_learner(run, api):
    writer = JournalWriter(run.ledger, "synchronizer")
    for second in range(8):
        for source in ("run", "evaluator", "eu-1", "us-2", "a-early")[: 5 if second < 4 else 4]:
            writer.point("loss", source, 8 - second, 100 * second, time=1000 + second)
    writer.event("lost", "us-2 went silent", "us-2")
    writer.flush()

    def sources(query: str) -> list[str]:
        return [curve["source"] for curve in api.get(f"/v1/curves?{query}").raise_for_status().json()["curves"]]

    assert sources("") == ["a-early", "eu-1", "evaluator", "run", "us-2"]
    assert sources("learners=1") == ["eu-1", "evaluator", "run"]
    assert api.get("/v1/curves?learner=us-2&since=1002&until=1003").json()["curves"] == [
        {"name": "loss", "source": "us-2", "time": [1002, 1003], "tokens": [200, 300], "value": [6, 5]}
    ]
    whole = api.get("/v1/curves?points=2").json()
    assert ({len(curve["value"]) for curve in whole["curves"]}, whole["more_events"]) == ({2}, False)
    assert whole["events"] == api.get("/v1/events").json()
    assert [event["kind"] for event in whole["events"]] == ["started", "lost"]
    for query in ("learner=us-2", "limit=1", f"since={whole['events'][1]['time']}"):
        assert api.get(f"/v1/events?{query}").json() == whole["events"][1:]
    assert api.get("/v1/curves?since=nan").status_code == 422


def test_without_redis_it_says_so_shows_nothing_live_and_still_acts(tmp_path, own_redis_server, serve):
    run = StagedRun(tmp_path, own_redis_server.url, quorum=2, learner_timeout_s=3600)
    run.join("eu-1", "us-2")
    run.commit(0, ["eu-1", "us-2"])
    api = serve(run)
    assert api.get("/v1/learners/eu-1").json()["state"] == "active"
    own_redis_server.kill()
    status = api.get("/v1/status").json()
    assert (status["state"], status["bus"], status["goodput"]) == ("waiting", "unreachable", None)
    assert "cannot reach Redis" in status["reason"]
    assert {(one["state"], one["tokens_per_s"]) for one in status["learners"]} == {("unknown", None)}
    assert [(one["version"], one["phase"]) for one in status["fragments"]] == [(1, "unknown"), (0, "unknown")]
    assert (api.get("/readyz").status_code, api.get("/healthz").status_code) == (503, 200)
    assert samples(api)["farflung_bus_up",] == 0
    assert ("farflung_learners", "lost") not in samples(api)
    about_redis, about_quorum = api.post("/v1/learners/eu-1/pause").json()["warnings"]
    assert ("Redis" in about_redis, "unreachable" in about_quorum, ref(run).paused) == (True, True, ("eu-1",))
    own_redis_server.start()
    assert api.get("/readyz").status_code == 200


@pytest.mark.parametrize("fault", [503, "hang"])
def test_without_the_store_it_answers_503_and_no_old_status(s3_url, s3_relay, serve, fault):
    run = StagedRun(s3_url)
    run.join("eu-1")
    api = serve(run)
    api.get("/v1/status").raise_for_status()
    s3_relay.inject(fault)
    requests = [("GET", "/v1/status"), ("POST", "/v1/learners/eu-1/pause"), ("GET", "/readyz"), ("GET", "/healthz")]
    with ThreadPoolExecutor(5) as pool:
        metrics = pool.submit(samples, api)
        replies = list(pool.map(lambda request: api.request(*request), requests))
    assert [reply.status_code for reply in replies] == [503, 503, 503, 200]
    assert "the store" in replies[0].json()["detail"]
    assert metrics.result() == {("farflung_store_up",): 0}
    s3_relay.heal()
    assert api.get("/v1/learners/eu-1").json()["state"] == "active"


@pytest.mark.parametrize(
    ("alive", "problem", "codes"), [(True, "", (200, 200)), (True, "s3://private", (200, 503)), (False, "", (503, 503))]
)
def test_a_synchronizers_probes(alive, problem, codes):
    with Server(probe_app(lambda: alive, lambda: problem), "127.0.0.1", 0) as server:
        replies = [httpx.get(server.url + path, trust_env=False) for path in ("/healthz", "/readyz")]
    assert tuple(reply.status_code for reply in replies) == codes
    assert "private" not in replies[1].text
