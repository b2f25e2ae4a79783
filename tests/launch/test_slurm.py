"""A fleet of Slurm and local learners, on a real Slurm."""

import json
import os
import re

import pytest

from cli.command import lines
from launch.fleets import ODD
from launch.slurm import slurm_cluster
from support.tools import output
from support.waiting import wait_gently

pytestmark = pytest.mark.server


@pytest.fixture
def _slurm(monkeypatch):
    with slurm_cluster(monkeypatch):
        yield


def queue():
    rows = (line.split() for line in output("squeue", "--noheader", "--format=%j %A %T").splitlines())
    return {re.sub(r"^ff-\w+-", "", name): (key, state) for name, key, state in rows}


@pytest.mark.usefixtures("_slurm")
def test_a_mixed_fleet_is_preempted_grows_and_finishes_with_no_job_left(fleet, monkeypatch):
    monkeypatch.setenv("NOTE_TOKEN", "a very secret token")
    group = {
        "backend": "slurm",
        "place": "cheap",
        "secrets": ["NOTE_TOKEN"],
        "options": {"nodelist": "one", "time": 30},
    }
    fleet.add("hpc", command=["python", "my script.py", *ODD], **group)
    fleet.add("here", check=False)
    assert sorted(fleet.launch()["started"]) == ["here-1", "hpc-1", "services"]
    fleet.wait_for("hpc-1", "joined, resumed=False")
    assert f"arguments {json.dumps(ODD)} in {fleet.folder}" in fleet.log("hpc-1")
    key = queue()["hpc-1"][0]
    known_to_slurm = output("scontrol", "write", "batch_script", key, "-") + output("scontrol", "show", "job", key)
    secrets = ["a very secret token", fleet.home.state.credentials["FARFLUNG_LEARNER_PASSWORD"]]
    assert "my script.py" in known_to_slurm and not any(secret in known_to_slurm for secret in secrets)

    output("sbatch", "--partition=urgent", "--nodelist=one", "--exclusive", "--output=/dev/null", "--wrap=true")
    fleet.wait_for("hpc-1", "left for preempted")
    fleet.wait_for("hpc-1", "joined, resumed=True")
    output("scancel", "--batch", "--signal=USR1", key)  # as ahead of the time limit
    fleet.wait_for("hpc-1", "left for preempted", 2)
    fleet.wait_for("hpc-1", "joined, resumed=True", 2)
    assert queue()["hpc-1"][0] == key

    fleet.values["learners"]["hpc"]["count"] = 2
    assert fleet.launch()["started"] == ["hpc-2"]
    everyone = ("here-1", "hpc-1", "hpc-2")
    wait_gently(lambda: all(fleet.jobs()[name]["learner"] == "active" for name in everyone), "all to train", 180)
    fleet.operate("set", f"total_tokens={fleet.operate('status')['tokens'] + 1000}")
    wait_gently(lambda: not queue() and not fleet.processes(), "every job to end", 180)
    assert {job["job"] for job in fleet.jobs().values()} == {"finished"}
    merged = {entry["learner"] for line in lines("history", "--store", fleet.store) for entry in line["merged"]}
    assert merged == set(everyone)


@pytest.mark.usefixtures("_slurm")
def test_a_learner_of_two_nodes_is_restarted_when_one_hangs_and_leaves_on_down(fleet):
    fleet.values["services"] |= {"backend": "slurm", "options": {"nodelist": "two"}}
    fleet.add("wide", backend="slurm", nodes=2, check=False, stalled_after_s=4)
    fleet.launch()
    fleet.wait_for("wide-1", "joined", 2)
    (fleet.folder / "hang-wide-1-1").touch()
    fleet.wait_for("wide-1", "took no step for too long")
    fleet.wait_for("wide-1", "joined", 4)
    assert fleet.down() == ["services", "wide-1"]
    assert not queue() and not fleet.processes()
    assert fleet.log("wide-1").rpartition("joined")[2].count("left for preempted") == 2


@pytest.mark.usefixtures("_slurm")
def test_a_job_keeps_its_variables_gets_keys_of_its_own_and_comes_back_where_preemption_cancels(
    make_fleet, s3_url, monkeypatch
):
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    monkeypatch.setenv("NOTE", "kept")
    fleet = make_fleet(s3_url)
    command = ["sh", "-c", 'echo "$AWS_ACCESS_KEY_ID" >key; echo "note $NOTE"; exec sleep 600']
    fleet.add("hpc", backend="slurm", place="harsh", command=command, options={"nodelist": "one"}, check=False)
    fleet.launch()
    fleet.wait_for("hpc-1", "note kept")
    assert (fleet.folder / "key").read_text().strip() not in ("", os.environ["AWS_ACCESS_KEY_ID"])
    output("sbatch", "--partition=urgent", "--nodelist=one", "--exclusive", "--output=/dev/null", "--wrap=true")
    fleet.wait_for("hpc-1", "note kept", 2)
    assert fleet.down() == ["hpc-1", "services"] and not queue()
