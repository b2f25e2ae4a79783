"""The SkyPilot backend. No cloud and no SkyPilot server is contacted."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from cli.command import answer_here
from farflung_services.launch.backends import skypilot
from farflung_services.launch.spec import TERMINATED
from launch.fleets import ODD
from support.servers import MissingServerError
from support.tools import ROOT, installed
from support.waiting import wait_gently

HERE = Path(__file__).parent
pytestmark = pytest.mark.slow


@pytest.fixture
def referee(tmp_path):
    def find():
        if not (python := ROOT / ".venv/skypilot/bin/python").exists():
            raise MissingServerError("SkyPilot is not installed; run `make skypilot`")
        return python

    def judge(calls):
        environment = {"HOME": str(tmp_path), "PATH": os.defpath, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        command = [python, "-P", HERE / "sky_referee.py"]
        done = subprocess.run(command, input=calls, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    python = installed(find)
    return judge


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """Its machines have a Python that sees the dependencies of this one."""
    venv.create(cloud := tmp_path / "cloud", symlinks=True)
    (next(cloud.glob("lib/*/site-packages")) / "outer.pth").write_text(sysconfig.get_path("purelib"))
    (sky := cloud / "programs/sky").parent.mkdir()
    sky.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{HERE}/sky_stand_in.py" "$@"\n')
    sky.chmod(0o755)
    monkeypatch.setenv("PATH", f"{sky.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_CLOUD", str(cloud))
    return cloud


def test_skypilot_reads_the_examples_tasks_as_they_are_meant(referee, tmp_path):
    calls = []
    for job in answer_here("launch", ROOT / "examples/fleet.toml", "--dry-run")["jobs"]:
        if job["backend"] == "skypilot":
            (file := tmp_path / f"{job['name']}.yaml").write_text(job["text"])
            calls.append(json.dumps({"words": [], "task": str(file)}))
    facts = referee("\n".join(calls))
    tasks = {task["envs"].get("FARFLUNG_LEARNER", "services"): task for task in facts["tasks"].values()}
    assert tasks.keys() == {"services", "america-1", "america-2", "europe-1"}
    for task in tasks.values():
        subprocess.run(["bash", "-n", "-c", task["setup"] + "\n" + task["run"]], check=True)
    america, europe = tasks["america-1"]["resources"], tasks["europe-1"]
    assert (america["infra"], america["accelerators"], america["use_spot"]) == ("aws/us-east-1", {"H100": 8}, True)
    assert america["job_recovery"]["recover_on_exit_codes"] == [TERMINATED]
    assert europe["num_nodes"] == 2 and "FARFLUNG_REDIS_PASSWORD" in europe["secrets"]
    services = tasks["services"]["resources"]
    assert services["ports"] == ["6380"] and 10 < float(services["memory"].rstrip("+")) < 20 and "memory" in america
    assert america["job_recovery"]["max_restarts_on_errors"] == 2 and "/data" in europe["file_mounts"]

    assert {name: name.startswith(skypilot._ENDED) for name in facts["ended"]} == facts["ended"]
    assert skypilot._LAUNCH in facts["requests"]
    assert {*skypilot._ACTIVITIES, skypilot._LOST} <= facts["ended"].keys()
    assert skypilot._NO_CONTROLLER in facts["no controller"]
    assert {"job_id", "job_name", "status"} <= set(facts["fields"])


def test_a_fleets_generated_commands_train_and_skypilot_accepts_every_call(make_fleet, s3_url, cloud, referee):
    fleet, keys = make_fleet(s3_url), ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    site = {"backend": "skypilot", "place": "aws/us-east-1", "python": str(cloud / "bin/python")}
    del fleet.values["services"]["host"]
    fleet.values["services"] |= site
    fleet.add(
        "far", command=["python", "my script.py", *ODD], env={"NOTE": "no", "NOTE_OUT": "~/$NOTE"}, spot=True, **site
    )
    assert fleet.launch()["started"] == ["services", "far-1"]
    wait_gently(lambda: fleet.operate("status")["rounds"], "a round", 180)
    assert fleet.jobs()["far-1"]["learner"] == "active"
    assert fleet.launch()["started"] == []
    home = fleet.home
    home.state.jobs["far-1"].submitting = True  # so that the server is asked for its requests too
    home.save()
    assert fleet.down() == ["far-1", "services"]
    wait_gently(lambda: not fleet.processes(), "every process to end")

    log, calls = fleet.log("far-1"), (cloud / "calls.jsonl").read_text()
    assert json.dumps(ODD) in log and "left for" in log and f"'NOTE_OUT': '{cloud}/3/no'" in log
    assert next(cloud.glob("lib/*/site-packages/farflung_services/launch/users.acl")).read_text()
    secrets = [*fleet.home.state.credentials.values(), os.environ[keys[1]]]
    assert not any(secret in log + calls for secret in secrets)
    assert not list(fleet.home.folder.glob("*.yaml"))
    given = json.loads((cloud / "3/task.yaml").read_text())["secrets"]
    assert given[keys[1]] != os.environ[keys[1]] and "--config=aws.remote_identity=NO_UPLOAD" in calls
    learner = referee(calls)["tasks"][fleet.home.prefix + "far-1"]
    assert learner["envs"]["NOTE"] == "no" and ODD[3] in learner["run"]
