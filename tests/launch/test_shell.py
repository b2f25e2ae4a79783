"""A command and its variables reach a job as a shell on the job's machine would give them."""

import json
import os
import subprocess
import sys

import pytest

from farflung_services.launch import shell
from launch.fleets import ODD

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ.get('VALUE')]))"


def output(command, **variables):
    environment = {"PATH": os.defpath, "HOME": "/home/a b", "SCRATCH": "/scratch/it's"} | variables
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('--out "$HOME/x" ~/y output_dir=~/z', ["--out", "/home/a b/x", "/home/a b/y", "output_dir=/home/a b/z"]),
        ("--compile=False # it's a comment", ["--compile=False"]),
        ("'$HOME' a#b \\\n  ${SEED:-7}", ["$HOME", "a#b", "7"]),
    ],
)
def test_a_command_is_expanded(typed, meant):
    text = f'"$PYTHON" -c "{SHOW}" {typed}'
    shell.check_command(text)
    assert json.loads(output(shell.run_command(text), PYTHON=sys.executable).stdout)[0] == meant
    assert output(shell.examine_command(text), PYTHON=sys.executable).returncode == 0
    assert "'/absent/python', is not" in output(shell.examine_command(text), PYTHON="/absent/python").stdout


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("$SCRATCH/out", "/scratch/it's/out"),
        ("~/bin:${SCRATCH}2:~", "/home/a b/bin:/scratch/it's2:/home/a b"),
        ('{"price": "$$5", "a~": `id`}\\', '{"price": "$5", "a~": `id`}\\'),
        *((text, text) for text in ODD if "$" not in text),
    ],
)
def test_a_variable_is_expanded_and_the_rest_stays_text(typed, meant):
    script = shell.exports({"VALUE": shell.check_variables(typed)}, expand=True) + 'printf %s "$VALUE"'
    assert output(["bash", "-c", script]).stdout == meant


def test_a_variable_that_is_not_set_stops_the_job_and_is_named():
    in_env = ["bash", "-c", shell.exports({"OUT": "$WORK/out"}, expand=True) + "echo started"]
    for command in (in_env, shell.run_command("echo $WORK/out")):
        done = output(command)
        assert done.returncode and not done.stdout and "WORK" in done.stderr
