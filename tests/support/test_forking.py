"""A forked Python must pass for a new one."""

import json
import os
import signal
import subprocess

import pytest

from support.cluster import PYTHONPATH
from support.forking import start_python
from support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    children = []

    def start(source, *arguments, **variables):
        name = f"script{len(children)}"
        (tmp_path / f"{name}.py").write_text(f"import atexit, json, os, signal, sys, torch\n{source}")
        environment, log = os.environ | {"PYTHONPATH": PYTHONPATH} | variables, tmp_path / f"{name}.log"
        command = ["-m", name] if len(children) % 2 else [f"{name}.py"]
        children.append(start_python([*command, *arguments], environment, tmp_path, log))
        return children[-1], log

    yield start
    for child in children:
        child.kill()
        child.wait()


def test_each_has_its_own_arguments_environment_folder_and_seeds(start, tmp_path):
    facts = "__name__, os.getpid(), sys.argv[1:], os.environ['WHO'], os.getcwd(), sys.stdin.read()"
    seen = []
    for who in "abc":
        child, log = start(f"print(json.dumps([{facts}, hash('x'), torch.initial_seed()]))", who, WHO=who)
        assert child.wait(120) == 0
        *own, hashed, seed = json.loads(log.read_text())
        assert own == ["__main__", child.pid, [who], who, str(tmp_path), ""]
        seen.append((hashed, seed))
    assert len({seed for _, seed in seen}) == 3
    assert seen[0][0] != seen[1][0] or "PYTHONHASHSEED" in os.environ


@pytest.mark.parametrize(("ending", "status", "text"), [("sys.exit(3)", 3, ""), ("1 / 0", 1, "ZeroDivisionError")])
def test_it_exits_as_python_does(start, ending, status, text):
    child, log = start(f"atexit.register(print, 'goodbye')\n{ending}")
    assert child.wait(120) == child.poll() == status
    assert "goodbye" in log.read_text() and text in log.read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_it(start, number):
    child, log = start("print('ready', flush=True)\nwhile True: __import__('time').sleep(0.01)")
    wait_until(lambda: "ready" in log.read_text(), "it to start")
    with pytest.raises(subprocess.TimeoutExpired):
        child.wait(0)
    child.send_signal(number)
    assert child.wait(120) == -number
