"""A small job that runs the doctor at a site before any GPU is asked for there."""

import subprocess

from farflung_services.launch import shell
from farflung_services.launch.agent.context import STOPPED, JobContext
from farflung_services.launch.spec import Report
from farflung_services.preflight.findings import Role
from farflung_services.preflight.redis_checks import check_redis
from farflung_services.preflight.store_checks import check_store

LARGEST_BYTES = 8_000_000
RESTS_S = (0.0, 2.0, 6.0)
"""Before each try, so that a refused request or a short outage does not fail a job."""


def examine(context: JobContext, role: Role, redis: str | None) -> Report:
    for rest_s in RESTS_S:
        if not context.rest(rest_s):
            return STOPPED
        found: dict[str, list[str]] = {"ok": [], "warning": [], "failed": []}
        for finding in (*check_store(None, role, LARGEST_BYTES), *check_redis(redis, role)):
            context.say(f"{finding.verdict:8} {finding.check:19} {finding.detail}")
            found[finding.verdict].append(f"{finding.check}: {finding.detail}; {finding.remedy}.")
        if not found["failed"]:
            return Report("passed", " ".join(found["warning"]))
    return Report("failed", " ".join(found["failed"]))


def check(context: JobContext) -> Report:
    search = subprocess.run(shell.examine_command(context.spec.command), stdout=subprocess.PIPE, errors="replace")
    return Report("failed", search.stdout) if search.returncode else examine(context, "learner", None)
