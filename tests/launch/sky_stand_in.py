"""Stands in for the program `sky`: it notes each call, and runs a task's commands here, under a HOME of the job's own.

`sky_referee.py` then holds the notes against SkyPilot itself.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["STAND_IN_CLOUD"])
WORDS = sys.argv[1:]


def note(**entry):
    with (CLOUD / "calls.jsonl").open("a") as calls:
        print(json.dumps(entry), file=calls)


def jobs():
    return [json.loads(file.read_text()) for file in sorted(CLOUD.glob("*/job.json"))]


def status(job):
    home = CLOUD / str(job["id"])
    if (home / "exit").exists():
        return "SUCCEEDED" if (home / "exit").read_text().strip() == "0" else "FAILED"
    return "CANCELLED" if (home / "cancelled").exists() else "RUNNING" if (home / "set-up").exists() else "PENDING"


def start():
    task, number = json.loads(text := Path(WORDS[-1]).read_text()), len(list(CLOUD.glob("*/job.json"))) + 1
    (home := CLOUD / str(number)).mkdir()
    (copy := home / "task.yaml").write_text(text)
    note(words=[*WORDS[:-1], str(copy)], task=str(copy))
    shutil.copytree(task["workdir"], home / "work") if "workdir" in task else (home / "work").mkdir()
    for target, source in task["file_mounts"].items():
        (path := home / target.removeprefix("~/")).parent.mkdir(exist_ok=True)
        (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, path)
    node = {"HOME": str(home), "PATH": os.environ["PATH"], "SKYPILOT_NODE_RANK": "0", "SKYPILOT_NODE_IPS": "127.0.0.1"}
    node |= {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    node["PIP_COMPILE"] = "0"
    script = 'flock ../../pip bash -c "$0" && touch ~/set-up && bash -c "$1"; echo $? >~/draft; mv ~/draft ~/exit'
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            ["bash", "-c", script, task["setup"], task["run"]],
            cwd=home / "work",
            env=node | task["envs"] | task["secrets"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    job = {"id": number, "name": task["name"], "pid": process.pid}
    (home / "job.json").write_text(json.dumps(job))


def cancel(job):
    import psutil  # slow, and most calls do without

    if status(job) in ("RUNNING", "PENDING"):
        for child in psutil.Process(job["pid"]).children():
            child.terminate()
    (CLOUD / str(job["id"]) / "cancelled").touch()


def answer():
    match WORDS:
        case ["api", "info", *_]:
            return {"server": {"url": "https://sky.example.com"}}
        case ["api", "status", *_]:
            return []
        case ["jobs", "queue", *_]:
            if not jobs():
                sys.exit("sky.exceptions.ClusterNotUpError: No in-progress managed jobs.")
            return [{"job_id": job["id"], "job_name": job["name"], "status": status(job)} for job in jobs()]
        case ["jobs", "cancel", "--yes", *numbers]:
            [cancel(job) for job in jobs() if str(job["id"]) in numbers]
        case ["jobs", "logs", *_, number]:
            print((CLOUD / number / "log").read_text())
        case _:
            sys.exit(f"the stand-in does not know {WORDS}")
    return None


if "launch" in WORDS[:2]:
    start()
else:
    note(words=WORDS)
    if (records := answer()) is not None:
        print("News of the API server", json.dumps(records, indent=2), sep="\n")
