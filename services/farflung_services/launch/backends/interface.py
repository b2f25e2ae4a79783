"""What a fleet needs of a scheduler. It finds its jobs by their names, which start with the fleet's prefix."""

import shlex
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Literal

from farflung.schema.errors import UnavailableError, UsageError
from farflung_services.launch import shell
from farflung_services.launch.jobs import Job
from farflung_services.launch.state import Home

Activity = Literal["pending", "running", "ending", "unknown"]


class Backend(ABC):
    programs: tuple[str, ...] = ()
    hint = ""
    poll_s = 1.0
    cancels_abruptly = True
    """Whether cancelling may kill a learner before it has left, so that it is better dismissed first."""

    def __init__(self, home: Home) -> None:
        self.home = home

    def require(self, key: str) -> None:
        for program in self.programs:
            if not shutil.which(program):
                raise UsageError(f"{key} needs the program {program}, which is not on PATH{self.hint}")

    @abstractmethod
    def scheduler(self) -> str:
        """Names the machine, cluster or server whose jobs this process sees."""

    @abstractmethod
    def describe(self, job: Job) -> str:
        """What `submit` hands over. It holds no secret."""

    @abstractmethod
    def submit(self, job: Job) -> None: ...

    @abstractmethod
    def jobs(self) -> dict[str, Activity]:
        """Those that have not ended."""

    @abstractmethod
    def cancel(self, names: Collection[str]) -> None:
        """Returns without waiting. A job that has ended is no error."""

    def lost(self) -> list[str]:
        """The jobs that the scheduler has lost track of, so that their machines may still run."""
        return []

    def log(self, name: str, most_bytes: int | None = None) -> str:
        return self.home.read_log(name, most_bytes)


def call(command: list[str], stdin: str = "", env: Mapping[str, str] | None = None, check: bool = True) -> str:
    try:
        done = subprocess.run(command, input=stdin, env=env, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UnavailableError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode and check:
        said = "\n".join((done.stderr.strip() or done.stdout.strip()).splitlines()[-8:])
        raise UnavailableError(f"{command[0]} failed: {said}")
    return done.stdout


def prologue(job: Job) -> tuple[str, str]:
    """On a machine that shares our files: the script up to the end of `setup`, and the Python for the agent."""
    python = job.site.python or sys.executable.replace("$", "$$")
    variables = shell.put_on_path(python) + shell.exports(job.env) + job.expansions
    script = f"set -e\n{variables}cd {shlex.quote(job.site.workdir)}\n{job.site.setup.strip()}"
    return script.rstrip("\n") + "\n", shell.expanding_word(python)
