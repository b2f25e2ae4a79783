"""Whole fleets on the backend `local`."""

import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote

import httpx
import psutil
import pytest
import redis

from cli.command import COMMAND, answer, answer_here, farflung, refusal, running
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import AccessError, ConflictError, NotFoundError, UnavailableError, UsageError
from farflung.transport.bus.redis_bus import RedisBus
from farflung_services.launch import credentials
from launch.fleets import ODD
from support.servers import free_port
from support.waiting import wait_gently, wait_until

pytestmark = pytest.mark.server


def script_of(fleet, name):
    return int(re.findall(r"process (\d+)\.", fleet.home.read_log(name, None))[-1])


def test_a_fleet_stays_up_keeps_its_secrets_and_goes_down(make_fleet, s3_url, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a very secret token")
    fleet = make_fleet(s3_url)
    fleet.add("a", command=["python", "my script.py", *ODD], secrets={"NOTE_TOKEN": "$MY_TOKEN"}, stalled_after_s=4)
    launched = answer("launch", fleet.save())
    assert launched["started"] == ["services", "a-1"]
    fleet.wait_for("a-1", "joined, resumed=False")
    assert fleet.log("a-1").splitlines().count(f"arguments {json.dumps(ODD)} in {fleet.folder}")

    made = fleet.home.state.credentials
    viewer = {"Authorization": f"Bearer {made['FARFLUNG_VIEWER_TOKEN']}"}
    assert httpx.get(launched["dashboard"] + "v1/status", headers=viewer).json()["store"] == s3_url
    status = subprocess.run(
        ["sh", "-c", '. "$0"; "$@"', launched["variables"], *COMMAND, "status"], capture_output=True
    )
    assert b"a-1" in status.stdout
    address = f"127.0.0.1:{fleet.values['services']['redis_port']}"
    with closing(RedisBus(credentials.redis_url(made, "learner", address), "x")) as bus, pytest.raises(AccessError):
        bus.send("announcements", b"")
    stranger = credentials.redis_url(
        made | {credentials.CERTIFICATE: credentials.generate()[credentials.CERTIFICATE]}, "learner", address
    )
    with closing(RedisBus(stranger, "x")) as bus, pytest.raises(AccessError, match="not trusted"):
        bus.send("progress", b"")
    with pytest.raises(redis.ConnectionError):
        redis.Redis.from_url(f"redis://{address}", retry=None).ping()

    os.kill(script_of(fleet, "a-1"), signal.SIGTERM)
    fleet.wait_for("a-1", "joined, resumed=True")
    os.kill(script_of(fleet, "a-1"), signal.SIGKILL)
    fleet.wait_for("a-1", "joined, resumed=True", 2)
    [server] = [process for process in fleet.processes() if process.name() == "redis-server"]
    server.kill()
    fleet.wait_for("services", "Ready to accept connections", 2)
    (fleet.folder / "hang-a-1-None").touch()
    fleet.wait_for("a-1", "joined, resumed=True", 3)
    causes = re.findall(r"the script (.*), and is started again", fleet.log("a-1"))
    assert causes == ["was preempted", "was killed by signal 9", "took no step for too long"]
    wait_gently(lambda: fleet.jobs()["a-1"]["learner"] == "active", "the learner to be shown")

    secrets = [*(value for name, value in made.items() if name != credentials.CERTIFICATE), "a very secret token"]
    secrets.append(os.environ["AWS_SECRET_ACCESS_KEY"])
    seen = [" ".join(process.cmdline()) for process in fleet.processes()] + [str(launched), fleet.log("services")]
    seen += [file.read_text() for file in fleet.home.folder.glob("*.sh")] + [fleet.log("a-1")]
    assert "'NOTE_TOKEN': '[secret]'" in seen[-1] and "FARFLUNG_ADMIN_TOKEN" not in seen[-1]
    assert not [secret for secret in secrets for text in seen if secret in text]
    assert not fleet.home.folder.stat().st_mode & 0o077

    assert answer("down", cwd=fleet.folder)["removed"] == ["a-1", "services"]
    assert not fleet.processes() and fleet.log("a-1").count("left for preempted") == 2
    assert not [secret for secret in secrets for file in fleet.home.folder.iterdir() if secret in file.read_text()]
    assert answer_here("down")["removed"] == [] and answer_here("verify", "--store", s3_url)["ok"]


def test_launching_again_changes_only_what_the_file_changed(fleet, tmp_path, monkeypatch):
    sleeper = ["sleep", "600"]
    fleet.add("a", command=sleeper, count=2)
    fleet.add("b", command=sleeper, check=False)
    fleet.launch()
    fleet.operate("set", "sync_every=12")
    wait_gently(lambda: sum(process.name() == "sleep" for process in fleet.processes()) == 3, "the scripts")
    before = set(fleet.processes())
    again = fleet.launch()
    assert (again["started"], sorted(again["kept"])) == ([], ["a-1", "a-2", "b-1", "services"])
    assert set(fleet.processes()) == before

    fleet.add("a", command=sleeper, count=1)
    fleet.add("b", command=["sleep", "601"], count=2, check=False)
    fleet.values["settings"]["quorum"] = 2
    changed = fleet.launch()
    assert [changed[key] for key in ("removed", "kept", "started")] == [["a-2"], ["services", "a-1"], ["b-1", "b-2"]]
    settings = fleet.operate("status")["settings"]
    assert (settings["quorum"], settings["sync_every"]) == (2, 12)

    fleet.values["settings"]["merge"] = "mean"
    del fleet.values["learners"]["b"]
    with pytest.raises(UsageError, match="merge cannot change"):
        fleet.launch()
    del fleet.values["settings"]["merge"]

    with monkeypatch.context() as elsewhere:  # another login node, with the same home folder
        elsewhere.setattr(socket, "gethostname", lambda: "login2")
        for command, kind in ((fleet.launch, ConflictError), (fleet.down, UnavailableError)):
            with pytest.raises(kind, match=r"started on the machine .*, and this is the machine login2"):
                command()
    fleet.values["store"] = str(tmp_path / "the next run")
    fleet.save()
    with pytest.raises(NotFoundError, match=r"others are up.*the run$"):
        fleet.down()
    fleet.values["store"] = fleet.store
    fleet.save()
    assert {name: job["job"] for name, job in fleet.jobs().items()} == dict.fromkeys(
        ("services", "a-1", "b-1", "b-2"), "running"
    )
    (fleet.home.folder / "fleet.json").unlink()
    with pytest.raises(ConflictError, match="knows nothing of: a-1, b-1, b-2, services"):
        fleet.launch()
    assert len(fleet.down()) == 4 and not fleet.processes()


def test_a_bad_site_gets_no_learner_and_a_crashing_script_is_given_up_on(make_fleet, s3_url, monkeypatch):
    monkeypatch.setenv("WRONG", "not the right key")
    fleet = make_fleet(s3_url)
    fleet.add("locked-out", secrets={"AWS_ACCESS_KEY_ID": "$WRONG", "AWS_SECRET_ACCESS_KEY": "${WRONG}"})
    fleet.add("typo", command="pyhton train.py")
    fleet.add("crashing", command=[sys.executable, "-c", "raise ValueError('no such data set')"], restarts=2)
    monkeypatch.setenv("SCRATCH", "/scratch")
    short = """sh -c 'echo "$@" "$OUT" >said' - --compile=False ~/a "$SCRATCH/b"  # a comment"""
    fleet.add("short", command=short, env={"OUT": "$SCRATCH/$FARFLUNG_LEARNER"})
    fleet.add("no-script", command="python -u trian.py")
    fleet.add("no-variable", command="python 'my script.py' --out $NOT_SET --rank $LOCAL_RANK")
    fleet.add("unset", env={"OUT": "$NOT_SET/out"})
    launched = fleet.launch(code=1)
    assert sorted(launched["started"]) == ["crashing-1", "services", "short-1"]
    assert "store reach" in launched["failed"]["locked-out"] and "'pyhton'" in launched["failed"]["typo"]
    assert "'trian.py'" in launched["failed"]["no-script"] and "NOT_SET" in launched["failed"]["no-variable"]
    assert "NOT_SET: parameter not set" in launched["failed"]["unset"]
    job = wait_gently(lambda: (job := fleet.jobs()["crashing-1"])["job"] == "failed" and job, "the agent to give up")
    assert "3 crashes in a row" in job["detail"] and "ValueError: no such data set" in job["detail"]
    assert "  | ValueError: no such data set" in farflung("logs", "crashing-1", fleet.file, "--tail", 3).stdout
    wait_gently(
        lambda: fleet.jobs()["short-1"]["detail"].startswith("the command has ended without joining"),
        "the short script",
    )
    assert (fleet.folder / "said").read_text() == f"--compile=False {Path.home()}/a /scratch/b /scratch/short-1\n"
    assert "it has crashing-1," in refusal("logs", "crashing", fleet.file, code=1)


def test_an_interrupted_launch_leaves_nothing_that_down_cannot_find(fleet):
    fleet.add("a", setup="touch in-setup; sleep 600")
    with subprocess.Popen([*COMMAND, "launch", fleet.save()]) as launch:
        wait_until((fleet.folder / "in-setup").exists, "the check's job", 120)
        assert "another launch" in refusal("down", fleet.file, code=1)
        launch.kill()
    assert answer_here("down")["removed"] == ["a-check", "services"] and not fleet.processes()


def test_with_a_redis_of_its_own_a_fleet_trains_and_ends_by_itself(fleet, redis_url, monkeypatch):
    monkeypatch.setenv("THE_REDIS", redis_url)
    fleet.values |= {"redis": "$THE_REDIS", "settings": {"total_tokens": 400}}
    fleet.add("pair", ranks=2, check=False)
    fleet.launch()
    assert "redis-server" not in [process.name() for process in fleet.processes()]
    wait_gently(lambda: not fleet.processes(), "every job to end", 180)
    assert {job["job"] for job in fleet.jobs().values()} == {"finished"}
    assert "rank 1" in fleet.log("pair-1") and fleet.operate("status")["state"] == "finished"
    assert [name.partition("-")[0] for name in Ledger.open(fleet.store).control().checkpoints] == ["end"]
    with pytest.raises(ConflictError, match=r"has finished; raise settings\.total_tokens"):
        fleet.launch()


def test_the_run_outlives_the_services_machine_and_follows_them_to_another_address(fleet):
    fleet.add("a", check=False)
    fleet.values["standby"] = {"second": {}}
    fleet.values["evaluators"] = {"judge": {"command": "sleep 600", "check": False}}
    assert fleet.launch()["started"] == ["services", "standby-second", "a-1", "judge-1"]
    ledger = Ledger.open(fleet.store)

    def more_rounds():
        before = wait_gently(ledger.heads, "the first learner", 120)[0].version
        wait_gently(lambda: ledger.heads()[0].version > before + 1, "more rounds", 120)

    more_rounds()
    for process in fleet.processes():
        with suppress(psutil.Error):
            if process.environ()["FARFLUNG_JOB"].endswith("/services"):
                process.kill()
    more_rounds()
    fleet.values["services"]["redis_port"] = free_port()
    assert fleet.launch()["started"] == ["services"]

    def on_redis():
        status = fleet.operate("status")
        processes = [*status["learners"], *status["synchronizers"]]
        return len(processes) == 3 and not any(one["slow_path"] for one in processes) and status["learners"][0]

    assert (
        wait_gently(lambda: (row := on_redis()) and row["state"] == "active" and row, "Redis", 120)["incarnation"] == 1
    )


def test_the_admin_service_speaks_tls_with_a_fleets_certificate(tmp_path):
    made, store = credentials.generate(), tmp_path / "run"
    Path(pem := tmp_path / "both.pem").write_text(unquote(made[credentials.KEY] + made[credentials.CERTIFICATE]))
    answer_here("init", "--store", store)
    assert "for TLS" in refusal("admin", "--store", store, "--port", 0, "--tls-certificate", tmp_path / "no", code=2)
    with running(tmp_path, "admin", "admin", "--store", store, "--port", 0, "--tls-certificate", pem) as admin:
        trust = ssl.create_default_context(cadata=unquote(made[credentials.CERTIFICATE]))
        trust.check_hostname = False
        url = admin.wait_for(r"https://127.0.0.1:\d+")[0]
        assert httpx.get(url + "/healthz", verify=trust, timeout=60).status_code == 200
