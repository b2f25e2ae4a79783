"""The copy that `make image` installs, run as a container would run it: unprivileged, and as process 1."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import yaml

from deploy.image import EXAMPLE, can_contain, contained, final, stages, variables
from support.tools import ROOT
from support.waiting import wait_until

IMAGE = ROOT / os.environ.get("IMAGE_ROOT", ".venv/image")


@pytest.fixture
def scratch():
    """The chart's /tmp."""
    if not (IMAGE.is_dir() and can_contain()):
        pytest.skip("this needs `make image`, and root with the right to make namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, int(final("USER")), -1)
        yield Path(folder)


@pytest.fixture
def start(scratch):
    started = []

    def start(*command, env=(), **how):
        environment = variables(IMAGE) | {"HOME": str(scratch), "FARFLUNG_STORE": str(scratch / "run")} | dict(env)
        words = contained(IMAGE, [str(word) for word in command], **how)
        started.append(subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:  # process 1 outlives `unshare`, since a change of user cancels --kill-child
            for inside in psutil.Process(process.pid).children():
                inside.kill()
        process.kill()
        process.communicate(timeout=60)


def printed(process):
    out, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors.decode()
    return out


def process_1(container):
    return wait_until(psutil.Process(container.pid).children, "process 1")[0]


@pytest.mark.server
def test_a_users_script_and_package_train_read_only_under_another_home_and_the_weights_come_out(start, redis_url):
    chart = {"env": {"FARFLUNG_REDIS": redis_url, "FARFLUNG_LEARNER": "own", "OMP_NUM_THREADS": "1"}, "read_only": True}
    printed(start("farflung", "init", "--set", "total_tokens=50000", **chart))
    synchronizer = start("farflung", "sync", **chart)
    command = yaml.safe_load(EXAMPLE.with_name("values.yaml").read_text())["learners"]["command"]
    assert b"own: budget" in printed(start(*command, **chart))
    printed(synchronizer)
    assert b"has finished" in printed(start("farflung", "init", "--set", "total_tokens=50000", **chart))
    assert b"another model" in printed(start("python", "infra/compose/built_in.py", "train", **chart))
    piped = printed(start("farflung", "export", "-", **chart))
    assert safetensors.torch.load(piped)["3.weight"].shape == (8, 64)
    name = f"{os.getpid()}.safetensors"
    printed(start("farflung", "export", name))
    (IMAGE / "app" / name).unlink()


@pytest.mark.parametrize("entrypoint", [True, False])
def test_sigterm_during_start_up_ends_the_container(start, scratch, entrypoint):
    """The command stops at a pipe that nobody writes to, before it has a handler."""
    os.mkfifo(pipe := scratch / "store", 0o666)
    env = {"FARFLUNG_STORE": "", "FARFLUNG_STORE_FILE": str(pipe)}
    container = start("farflung", "train", env=env, entrypoint=entrypoint)

    def reading():
        assert container.poll() is None, container.stderr.read()
        with suppress(OSError):
            return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)

    with open(wait_until(reading, "the command to read", 120), "w"):
        process_1(container).send_signal(signal.SIGTERM)
        assert container.wait(60) == 128 + signal.SIGTERM


def test_the_cuda_image_finds_the_driver_has_a_compiler_and_refuses_the_cpu(start):
    env = variables(IMAGE, "cuda")
    assert "/usr/local/nvidia/lib64" in env["LD_LIBRARY_PATH"].split(":")
    assert any("g++" in rest for verb, rest in stages()["cuda"] if verb == "RUN")
    learner = start("python", "train.py", env=env)
    assert b"this learner needs a GPU" in learner.communicate(timeout=120)[1] and learner.returncode == 1
