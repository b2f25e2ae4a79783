"""`farflung doctor`."""

from dataclasses import asdict
from enum import StrEnum
from itertools import chain
from json import dumps
from typing import Annotated

import typer

from farflung_services.cli.options import JsonOption, RedisOption, StoreOption, whole_option
from farflung_services.cli.output import say


class RoleChoice(StrEnum):
    learner = "learner"
    service = "service"


def doctor(
    store: StoreOption = None,
    redis: RedisOption = None,
    role: Annotated[
        RoleChoice, typer.Option(help="Whose permissions to expect: a learner's, or a synchronizer's and admin's.")
    ] = RoleChoice.learner,
    max_mb: Annotated[int, whole_option("The largest object that measures bandwidth.", 1, 4096)] = 64,
    json: JsonOption = False,
) -> None:
    """Check that this site can take part in a run, and measure its link. Safe beside a live run."""
    from farflung_services.preflight.redis_checks import check_redis
    from farflung_services.preflight.store_checks import check_store

    findings = []
    for finding in chain(check_store(store, role.value, max_mb * 10**6), check_redis(redis, role.value, store)):
        findings.append(finding)
        if not json:
            say(f"{finding.verdict:8} {finding.check:19} {finding.detail}")
            if finding.remedy:
                say(f"{'':28} remedy: {finding.remedy}")
    failed = sum(finding.verdict == "failed" for finding in findings)
    if json:
        print(dumps({"ok": not failed, "checks": [asdict(finding) for finding in findings]}))
    else:
        say(f"\n{failed} of {len(findings)} checks failed" if failed else f"\nThis site is ready for a {role.value}.")
    if failed:
        raise typer.Exit(1)
