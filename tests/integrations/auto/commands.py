"""`farflung run` around a command, and what came of it."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from cli.command import COMMAND, running
from farflung.ledger.ledger import Ledger
from farflung.ledger.weights import read_weights

SCRIPTS = Path(__file__).with_name("scripts")
PYTHON = sys.executable


def run_here(*command, learners=2, code=0, **settings):
    """Returns all that was printed."""
    __tracebackhide__ = True
    flags = [word for key, value in ({"sync_every": 4} | settings).items() for word in ("--set", f"{key}={value}")]
    words = [*COMMAND, "run", "--learners", learners, "--port", 0, *flags, "--", *command]
    done = subprocess.run([*map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == code, done.stdout
    return done.stdout


def one_learner(cluster, *command, name="a", flags=()):
    place = ("--store", cluster.store, "--redis", cluster.redis, "--name", name)
    return running(cluster.folder, name, "run", *place, *flags, "--", *command)


def ledger_here():
    return Ledger.open("farflung-run")


def published():
    return read_weights(ledger_here())


def steps(output):
    """Each is written at once, though perhaps within another process's line."""
    return [json.loads(record) for record in re.findall(r"step ({.*?})\n", output)]


def seen(output):
    return Counter(number for step in steps(output) for number in step["examples"])
