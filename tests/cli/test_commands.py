"""The commands that read and steer, on a staged run."""

import io
import json
import os
import signal
import subprocess

import httpx
import pytest
from rich.console import Console

from cli.command import COMMAND, answer, farflung, lines, running
from farflung_services.cli.views import status_view
from support.staged import StagedRun


@pytest.fixture
def run(tmp_path, monkeypatch) -> StagedRun:
    run = StagedRun(tmp_path / "store", quorum=2)
    run.join("eu-1", "us-2")
    run.commit(0, ["eu-1", "us-2"])
    run.commit(1, ["eu-1"], rejected={"us-2": "not finite"})
    monkeypatch.setenv("FARFLUNG_STORE", run.store)
    return run


def test_history_prints_one_commit_a_line_without_version_0(run):
    first, second = lines("history")
    assert (first["fragment"], first["version"], first["update_bytes"]) == (0, 1, 700)
    assert (first["hash"], first["time"]) == (run.heads[0].hash, run.heads[0].time)
    merged = {"learner": "eu-1", "steps": 24, "tokens": 1000, "share": 1.0, "bytes": 500, "guarded": "", "age": 0}
    assert second["merged"] == [merged]
    assert second["rejected"] == [{"learner": "us-2", "reason": "not finite"}]
    assert "eu-1 100%; us-2 rejected as not finite" in farflung("history").stdout


def test_actions_need_the_store_alone_and_are_audited(run):
    assert "the quorum of 2 is unreachable" in farflung("pause", "eu-1").stderr
    assert farflung("pause", "eu-1").stdout == "eu-1 is paused (nothing changed)\n"
    farflung("weight", "us-2", "0.25")
    assert answer("set", "quorum=1", "grace=2.5")["warnings"] == []
    status = answer("status")
    assert (status["quorum"], status["settings"]["grace"]) == (1, 2.5)
    assert (status["learners"][0]["state"], status["learners"][1]["weight"]) == ("paused", 0.25)
    assert [entry["action"] for entry in lines("audit")] == ["set", "weight", "pause", "start"]
    assert "set quorum=1 grace=2.5" in farflung("audit").stdout


@pytest.mark.parametrize("command", ["status", "checkpoint now"])
def test_admin_commands_do_not_load_torch(run, command):
    imports = farflung(*command.split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "farflung.ledger" in imports
    assert "torch" not in imports


@pytest.mark.parametrize("command", ["history", "history --json", "status", "status --watch --json"])
def test_a_closed_pipe_is_quiet(run, command):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *command.split()], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_the_terminal_view_obeys_neither_markup_nor_escapes(run):
    run.beat("eu-1", region="[red]x[/blue]\x1b[2J")
    console = Console(file=io.StringIO(), width=120)
    console.print(status_view(run.status()))
    assert "[red]x[/blue]\ufffd[2J" in console.file.getvalue()
    assert "us-2: last rejected as not finite" in console.file.getvalue()


def test_watch_follows_the_run_until_ctrl_c(run, tmp_path):
    with running(tmp_path, "watch", "status", "--watch", "--json") as watch:
        watch.wait_for('"rounds":2')
        run.commit(0, ["eu-1"])
        watch.wait_for('"rounds":3')
        watch.process.send_signal(signal.SIGINT)
        assert watch.process.wait() == 130
    assert [json.loads(line)["rounds"] for line in watch.output().splitlines()][-1] == 3


def test_admin_prints_the_token_that_it_generates(run, tmp_path):
    with running(tmp_path, "admin", "admin", "--port", 0) as admin:
        url, token = admin.wait_for(r"Dashboard: (http://127.0.0.1:\d+)/#token=(\w+)\n").groups()
        reply = httpx.get(f"{url}/v1/status", headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60)
    assert reply.json()["run"] == run.run
    assert token not in admin.stderr.read_text()


def test_admin_logs_json_and_never_a_configured_token(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FARFLUNG_ADMIN_TOKEN", "hunter2")
    with running(tmp_path, "admin", "admin", "--port", 0, "--log-json") as admin:
        url = admin.wait_for(r'http://127.0.0.1:\d+(?=")').group()
        with httpx.Client(headers={"Authorization": "Bearer hunter2"}, trust_env=False, timeout=60) as client:
            client.post(f"{url}/v1/learners/eu-1/pause?token=hunter2").raise_for_status()
        admin.process.terminate()
        assert admin.process.wait() == 0
    assert "admin action 2: eu-1 is paused" in [json.loads(line)["message"] for line in admin.output().splitlines()]
    assert "hunter2" not in admin.output()
