"""A small job that runs the doctor at a site before any GPU is asked for there."""

import os
import shutil
from contextlib import suppress
from itertools import chain

from farflung.schema.errors import FarflungError
from farflung_services.launch.agent.post import STOPPED, Post
from farflung_services.launch.agent.watch import Watch
from farflung_services.launch.orders import Report
from farflung_services.preflight.findings import Role
from farflung_services.preflight.redis_checks import check_redis
from farflung_services.preflight.store_checks import check_store

LARGEST_BYTES = 8_000_000
PATIENCE_S = 10.0


def examine(post: Post, role: Role, redis: str) -> Report:
    found: dict[str, list[str]] = {"ok": [], "warning": [], "failed": []}
    for finding in chain(check_store(None, role, LARGEST_BYTES), check_redis(redis, role)):
        post.say(f"{finding.verdict:8} {finding.check:19} {finding.detail}")
        found[finding.verdict].append(f"{finding.check}: {finding.detail}; {finding.remedy}.")
    if found["failed"]:
        return Report("failed", " ".join(found["failed"]))
    return Report("passed", " ".join(found["warning"]))


def check(post: Post) -> Report:
    for program in post.orders.command:
        if not shutil.which(program):
            return Report("failed", f"the command's program, {program!r}, is not on the job's PATH or not executable")
    with suppress(FarflungError):  # the doctor says it better
        Watch(post, os.environ["FARFLUNG_REDIS"]).wait_for_run(PATIENCE_S)
    return STOPPED if post.signalled else examine(post, "learner", os.environ["FARFLUNG_REDIS"])
