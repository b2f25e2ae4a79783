"""What a fleet does when SkyPilot is in trouble, or its server is not safe. `sky` is a model of its answers."""

import json
import pwd
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from farflung.schema.errors import ConflictError, FarflungError, UnavailableError, UsageError
from farflung_services.cli.main import app
from farflung_services.launch.backends import skypilot, skypilot_server
from farflung_services.launch.spec import host_line

NO_SERVER = "No SkyPilot API server is connected"


def server_at(url):
    return json.dumps({"server": {"url": url}}, indent=2)


class Sky:
    def __init__(self):
        self.info, self.calls = server_at("https://ann:hunter2@sky.example.com"), []
        self.log = ""
        self.jobs, self.after_cancel = [], "CANCELLED"
        self.interrupting, self.on_its_way = False, []

    def __call__(self, command, check=True):
        self.calls.append(command[1:3])
        answer = self._answer(command[1:])
        return answer if isinstance(answer, str) else json.dumps(answer, indent=2)

    def _answer(self, words):
        match words:
            case ["api", "info", *_]:
                return self.info
            case ["api", "status", *_]:
                if self.on_its_way and self.calls.count(["api", "status"]) > 2:
                    self.jobs.append(self.on_its_way.pop())
                return [{"name": "sky.jobs.launch"}] * len(self.on_its_way)
            case ["jobs", "launch", "--name", name, *_, file]:
                job = {"job_id": len(self.jobs) + 1, "job_name": name, "status": "PENDING"}
                if name.endswith("services"):
                    ticket = re.search(r'ticket\\":\\"(\w+)', Path(file).read_text())[1]
                    job["status"], self.log = (
                        "RUNNING",
                        f"{host_line(ticket, '127.0.0.1')}\nfarflung job {ticket} ready:",
                    )
                elif self.interrupting:
                    self.on_its_way.append(job)
                    raise KeyboardInterrupt
                self.jobs.append(job)
            case ["jobs", "queue", *_]:
                return self.jobs
            case ["jobs", "cancel", "--yes", *numbers]:
                for job in (self.jobs[int(number) - 1] for number in numbers):
                    job["status"] = "CANCELLED" if job["job_name"].endswith("services") else self.after_cancel
            case ["jobs", "logs", *_]:
                return self.log
        return ""


@pytest.fixture
def sky(monkeypatch):
    sky = Sky()
    for module in (skypilot, skypilot_server):
        monkeypatch.setattr(module, "call", sky)
    monkeypatch.setattr(skypilot.SkyPilot, "programs", ())
    monkeypatch.setattr(skypilot, "write_wheel", Path.touch)
    monkeypatch.delenv(skypilot_server.ENDPOINT, raising=False)
    return sky


@pytest.fixture
def fleet(make_fleet, s3_url, sky, monkeypatch):
    monkeypatch.setattr(skypilot.SkyPilot, "poll_s", 0.0)
    fleet = make_fleet(s3_url)
    del fleet.values["services"]["host"]
    fleet.values["services"]["backend"] = "skypilot"
    fleet.add("far", backend="skypilot", check=False)
    return fleet


def test_services_that_are_being_recovered_are_left_alone_with_their_learners(fleet, sky):
    fleet.launch()
    sky.jobs[0]["status"] = "RECOVERING"
    assert fleet.launch()["kept"] == ["services", "far-1"] and ["jobs", "cancel"] not in sky.calls


def test_down_ends_a_job_that_an_interrupted_launch_left_on_its_way(fleet, sky):
    sky.interrupting = True
    fleet.save()
    assert CliRunner().invoke(app, ["launch", str(fleet.file)]).exit_code == 130
    assert fleet.down() == ["far-1", "services"]
    assert [job["status"] for job in sky.jobs] == ["CANCELLED"] * 2


def test_down_does_not_vouch_for_machines_that_skypilot_has_lost(fleet, sky):
    fleet.launch()
    sky.after_cancel = "FAILED_CONTROLLER"
    with pytest.raises(FarflungError, match=f"far-1, whose machines may still run.*{fleet.home.prefix}"):
        fleet.down()
    assert sky.jobs[0]["status"] == "CANCELLED" and fleet.down() == []


def test_another_server_is_not_asked_about_the_fleet(fleet, sky):
    fleet.launch()
    sky.info = server_at("https://other.example.com")
    for command, kind in ((fleet.launch, ConflictError), (fleet.down, UnavailableError)):
        with pytest.raises(kind, match=r"started on the server https://sky\.example\.com,"):
            command()
    assert fleet.home.state.credentials and sky.jobs[0]["status"] == "RUNNING"


@pytest.fixture
def machine(monkeypatch):
    def set_up(shell, has_slurm=False):
        account = pwd.struct_passwd(("bob", "x", 54_321, 100, "", "/home/bob", shell))
        monkeypatch.setattr(pwd, "getpwall", lambda: [account])
        monkeypatch.setattr(pwd, "getpwuid", lambda _: account)
        monkeypatch.setattr(shutil, "which", lambda name: name != "sbatch" or has_slurm)

    return set_up


@pytest.mark.parametrize("info", [NO_SERVER, server_at("http://127.0.0.1:46580")], ids=["not started", "started"])
@pytest.mark.parametrize(
    ("shell", "has_slurm", "said"), [("/bin/bash", False, "bob can log in"), ("/sbin/nologin", True, "login node")]
)
def test_a_local_server_is_neither_started_nor_used_on_a_shared_machine(
    fleet, sky, machine, info, shell, has_slurm, said
):
    machine(shell, has_slurm)
    sky.info = info
    with pytest.raises(UsageError, match=f"{said}.*sky api login"):
        fleet.launch()
    assert sky.calls == [["api", "info"]]


@pytest.mark.parametrize("why", ["nobody else is here", "they are trusted"])
def test_a_local_server_is_used_where_that_is_safe(fleet, sky, machine, monkeypatch, why):
    machine("/sbin/nologin" if why == "nobody else is here" else "/bin/bash")
    if why == "they are trusted":
        monkeypatch.setenv(skypilot_server.ENDPOINT, "http://127.0.0.1:46580")
    sky.info = NO_SERVER
    assert fleet.launch()["started"] == ["services", "far-1"]
