"""The Helm chart, rendered. No cluster runs it."""

import subprocess

import kubernetes_validate
import pytest
import typer
import yaml

from farflung.schema.parsing import parse_assignments
from farflung.schema.settings import parse_settings
from farflung_services.cli.main import app
from support.tools import ROOT, output, tool

CHART = ROOT / "infra/helm/farflung"


def helm(verb, role, *settings):
    name = ["site"] if verb == "template" else ["--strict"]
    return [tool("helm"), verb, *name, CHART, "-f", CHART / f"examples/{role}.yaml", *(f"--set={s}" for s in settings)]


def render(role, *settings):
    return list(filter(None, yaml.safe_load_all(output(*helm("template", role, *settings)))))


def pods(objects):
    return [found["spec"]["template"] for found in objects if "template" in found.get("spec", {})]


def containers(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]


def variables(container):
    return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in container["env"]}


def parsed(container):
    """The options that the real command reads from a container's command line."""
    program, name, *arguments = container["command"]
    assert program == "farflung"
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("role", ["home", "learners"])
@pytest.mark.parametrize(
    "settings", [(), ("identity.awsRoleArn=", "secrets.store=keys", "secrets.files=ca", "env.N=1")]
)
def test_it_is_valid_and_holds_together(role, settings):
    output(*helm("lint", role, *settings))
    objects = render(role, *settings)
    for found in objects:
        kubernetes_validate.validate(found, "1.33", strict=True)
        assert found["kind"] != "Secret"
        if selector := found.get("spec", {}).get("selector"):
            assert [pod["metadata"]["labels"] for pod in pods(objects)].count(
                selector.get("matchLabels", selector)
            ) == 1
    assert "PodDisruptionBudget" in {found["kind"] for found in objects}
    for pod in pods(objects):
        assert pod["spec"]["securityContext"]["runAsNonRoot"] and pod["spec"]["shareProcessNamespace"]
        for container in containers(pod):
            assert parsed(container)
            assert container["resources"]["requests"] and container["resources"]["limits"]
            assert {m["name"] for m in container["volumeMounts"]} == {v["name"] for v in pod["spec"]["volumes"]}
            assert "secretKeyRef" in variables(container)["FARFLUNG_REDIS"]


def test_home_probes_the_ports_it_serves_and_creates_the_run():
    admin, synchronizer = sorted(map(containers, pods(render("home"))), key=lambda pair: pair[1]["name"])
    for (init, main), option in ((admin, "port"), (synchronizer, "health_port")):
        assert [port["containerPort"] for port in main["ports"]] == [parsed(main)[option]]
        assert {"startupProbe", "livenessProbe", "readinessProbe"} <= set(main)
        settings = parse_settings(parse_assignments(parsed(init)["assignments"]))
        assert (settings.quorum, settings.total_tokens) == (2, 2_000_000_000)
    assert "secretKeyRef" in variables(admin[1])["FARFLUNG_ADMIN_TOKEN"]


def test_a_users_image_and_script_replace_the_built_in_ones():
    objects = yaml.safe_load_all(output(*helm("template", "learners"), "-f", ROOT / "examples/container/values.yaml"))
    (learner,) = containers(pods(filter(None, objects))[0])
    assert (learner["image"], " ".join(learner["command"])) == (
        "registry.example.com/my-learner:1",
        "farflung run -- python train.py",
    )


def test_learners_have_stable_names_an_identity_and_nothing_of_home():
    objects = render("learners")
    assert sorted(found["kind"] for found in objects) == ["PodDisruptionBudget", "ServiceAccount", "StatefulSet"]
    (pod,) = pods(objects)
    (learner,) = containers(pod)
    given = variables(learner)
    assert given["FARFLUNG_LEARNER"] == "tokyo-$(POD_NAME)"
    assert list(given).index("POD_NAME") < list(given).index("FARFLUNG_LEARNER")
    assert "FARFLUNG_ADMIN_TOKEN" not in given and "ports" not in learner
    (mount,) = (mount for mount in learner["volumeMounts"] if mount["name"] == "identity")
    (volume,) = (volume for volume in pod["spec"]["volumes"] if volume["name"] == "identity")
    token = volume["projected"]["sources"][0]["serviceAccountToken"]
    assert given["AWS_WEB_IDENTITY_TOKEN_FILE"] == f"{mount['mountPath']}/{token['path']}"


@pytest.mark.parametrize(
    ("role", "setting", "named"),
    [
        ("learners", "learners.region=", "learners.region"),
        ("learners", "role=learner", "role"),
        ("home", "store=/data", "store"),
        ("home", "synchroniser.replicas=3", "synchroniser"),
        ("home", "settings.single_synchronizer=true", "replicas=1"),
    ],
)
def test_wrong_values_are_refused_by_name(role, setting, named):
    done = subprocess.run(helm("template", role, setting), capture_output=True, text=True)
    assert done.returncode != 0 and named in done.stderr
