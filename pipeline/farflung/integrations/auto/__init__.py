"""Making an unchanged command a learner. `environment` gives every Python that it starts the hooks of `hooks`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

REPORT = "FARFLUNG_REPORT"
"""Names a file, to which the ranks on this machine add a word as they begin to join, and another once they have."""
JOINING, JOINED = "joining", "joined"
TOKENS = "FARFLUNG_TOKENS_PER_STEP"
OUTPUT_SUFFIX = "FARFLUNG_OUTPUT_SUFFIX"
"""For a trainer's output folder, where several learners share one working directory."""

NOT_JOINED = (
    "the command has ended without joining the run. It must take an optimizer step, in a Python that has Farflung and "
    "is given PYTHONPATH and the FARFLUNG_ variables: not with -I, -E or -S, and not across ssh or into a container. "
    "A script that names farflung.join is left to call it"
)
SECOND_TRAINING = (
    "the command begins a second training, which each learner would do alone, since a run holds only the first. "
    "Make each stage a command and a run of its own, or join in the script: with farflung.join or FarflungCallback"
)


def environment(base: Mapping[str, str], report: Path) -> dict[str, str]:
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [base.get("PYTHONPATH")])]
    env = {**base, "PYTHONPATH": os.pathsep.join(paths), REPORT: str(report)}
    # In a job that was submitted without its variables, srun passes on only those that are named.
    exported = base.get("SLURM_EXPORT_ENV", "ALL").split(",")
    if "ALL" not in exported:
        ours = [name for name in env if name == "PYTHONPATH" or name.startswith("FARFLUNG_")]
        env["SLURM_EXPORT_ENV"] = ",".join([*(name for name in exported if name not in ("NONE", "NIL", "")), *ours])
    return env


def has_reached(report: Path, word: str) -> bool:
    return report.exists() and word in report.read_text(encoding="ascii").split()


def learner_in(report: Path) -> tuple[str, int] | None:
    """The name and the incarnation with which the command has last joined."""
    found = re.findall(r"(\S+)@(\d+)", report.read_text(encoding="ascii")) if report.exists() else []
    return (found[-1][0], int(found[-1][1])) if found else None
