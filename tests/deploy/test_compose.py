"""compose.yaml, the image's recipe and the monitoring set-up."""

import json
import re
from pathlib import Path
from typing import get_args

import httpx
import pytest
import yaml

from deploy.image import EXAMPLE, copies, instructions
from deploy.stack import Stack, configuration
from farflung_services.status.models import AlertCode
from support.servers import HOST
from support.tools import ROOT
from support.waiting import wait_gently

MONITORING = ROOT / "infra/monitoring"
RULES = yaml.safe_load((MONITORING / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "grafana/dashboards/farflung.json").read_text())["panels"]
HTTP = httpx.Client(timeout=60, headers={"Connection": "close"})  # a new client loads every root certificate


@pytest.fixture(scope="module")
def services():
    return configuration("monitoring")["services"]


def test_up_alone_starts_a_whole_run():
    replicas = {name: s.get("deploy", {}).get("replicas", 1) for name, s in configuration()["services"].items()}
    assert replicas == {"minio": 1, "redis": 1, "init": 1, "synchronizer": 2, "admin": 1, "learner": 3, "evaluator": 1}


def test_a_users_script_takes_the_place_of_the_built_in_model():
    services = configuration(override=EXAMPLE.with_name("compose.override.yaml"), LEARNERS="5")["services"]
    learner = services["learner"]
    assert Path(learner["build"]["context"], learner["build"]["dockerfile"]) == EXAMPLE
    assert ("ARG", f"FARFLUNG_IMAGE={services['init']['image']}") in instructions(EXAMPLE)
    assert learner["command"][-2:] == ["python", "train.py"]
    assert (learner["deploy"]["replicas"], services["evaluator"]["deploy"]["replicas"]) == (5, 0)


def test_ports_are_on_loopback_and_scaled_services_have_none(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {HOST}
    assert not any({"ports", "container_name"} & set(services[name]) for name in ("learner", "synchronizer"))


def test_images_are_pinned_and_ours_is_never_pulled(services):
    for service in services.values():
        if service["image"] == services["init"]["image"]:
            assert service["pull_policy"] == "never"
        else:
            assert re.search(r":v?\d+\.\d+\.\d+|@sha256:", service["image"])


def test_every_secret_says_that_it_is_local(services):
    variables = [item for service in services.values() for item in service.get("environment", {}).items()]
    secrets = [value for name, value in variables if re.search("PASSWORD|TOKEN|KEY|_AUTH$|FARFLUNG_REDIS", name)]
    assert secrets and all("local-only" in value for value in secrets)


def test_what_is_built_and_mounted_exists(services):
    """`docker compose config` does not look."""
    build = services["init"]["build"]
    assert Path(build["context"], build["dockerfile"]) == ROOT / "infra/Dockerfile"
    assert all(("ARG", f"{name}={value}") in instructions() for name, value in build["args"].items())
    admitted = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")}
    assert {source for sources, _ in copies() for source in sources} == admitted
    binds = [v["source"] for service in services.values() for v in service.get("volumes", ()) if v["type"] == "bind"]
    assert all((ROOT / path).exists() for path in [*admitted, *binds])


def test_the_image_does_not_run_as_root():
    assert int([rest for verb, rest in instructions() if verb == "USER"][-1]) > 0


def test_alerts_name_real_warnings_and_panels_a_real_source():
    codes = {
        code for rule in RULES for found in re.findall(r'code=~?"(.*?)"', rule["expr"]) for code in found.split("|")
    }
    assert codes and codes <= set(get_args(AlertCode))
    (source,) = yaml.safe_load((MONITORING / "grafana/datasources/prometheus.yml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in PANELS} == {source["uid"]}


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path)
    yield stack
    stack.kill()


def read(stack, path):
    stack.check()
    headers = {"Authorization": f"Bearer {stack.environment('admin')['FARFLUNG_VIEWER_TOKEN']}"}
    return HTTP.get(f"http://{HOST}:{stack.ports['8470']}{path}", headers=headers).raise_for_status()


def query(stack, expression):
    reply = HTTP.get(f"http://{HOST}:{stack.ports['9090']}/api/v1/query", params={"query": expression})
    return reply.raise_for_status().json()["data"]["result"]


def training(stack, learners, past=0):
    """The status, once this many learners have each had work merged and two synchronizers are up."""

    def status():
        now = read(stack, "/v1/status").json()
        merged = {one["name"] for one in now["learners"] if one["state"] == "active" and one["tokens_merged"]}
        everyone = merged == {f"learner-{number + 1}" for number in range(learners)}
        return everyone and len(now["synchronizers"]) == 2 and now["rounds"] > past + 1 and now

    return wait_gently(status, f"{learners} learners to train", 400)


@pytest.mark.server
def test_the_stack_trains_is_monitored_resumes_and_scales(stack):
    stack.configure(FARFLUNG_RUN="second", LEARNERS="2")
    stack.up("prometheus")
    before = training(stack, 2)
    assert len(before["fragments"]) == 4
    assert f"http://{HOST}:{stack.ports['8470']}/#token=local-only-admin-token" in stack.log("init")
    assert "<html" in read(stack, "/").text
    for expression in (target["expr"] for panel in PANELS for target in panel["targets"]):
        wait_gently(lambda: query(stack, expression), f"data for the panel {expression}", 120)  # noqa: B023
    for metric in {name for rule in RULES for name in re.findall(r"farflung_\w+", rule["expr"])}:
        assert query(stack, metric), metric
    wait_gently(lambda: "held-out loss" in stack.log("evaluator"), "the evaluator", 120)
    assert stack.stop("learner") == [0, 0]
    assert stack.stop("synchronizer") == [0, 0]
    wait_gently(lambda: query(stack, 'ALERTS{alertname="FarflungNoSynchronizer"}'), "the alert")
    stopped = read(stack, "/v1/status").json()
    stack.down()

    stack.configure()  # it names no run, and stays with the last
    stack.up(learner=3, evaluator=0)
    after = training(stack, 3, past=stopped["rounds"])
    assert after["run"] == before["run"]
    assert after["tokens"] > stopped["tokens"]
    resumed = re.findall(r"(learner-\d) resumes from its save", stack.log("learner"))
    assert sorted(resumed) == ["learner-1", "learner-2"]
