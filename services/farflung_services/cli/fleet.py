"""The commands that start, show and end a fleet."""

import os
import shlex
import sys
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farflung.schema.errors import NotFoundError, UsageError
from farflung_services.cli.actions import author
from farflung_services.cli.options import JsonOption, UnusedRedis, whole_option
from farflung_services.cli.output import UNKNOWN, columns, figure, note, say

if TYPE_CHECKING:
    from farflung_services.launch.fleet import Fleet
    from farflung_services.launch.fleet_file import FleetFile

USUAL_FILE = Path("fleet.toml")
_WHICH = "Default: that of $FARFLUNG_STORE or ./fleet.toml, or the only one."
FleetStore = Annotated[
    str | None, typer.Option("--store", metavar="URL", help=f"The store of the fleet's run. {_WHICH}")
]
FileArgument = Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The fleet's file.", show_default=False)]


def _fleet_of(store: str, file: "FleetFile | None" = None) -> "Fleet":
    from farflung.transport.urls import store_address
    from farflung_services.launch.fleet import Fleet
    from farflung_services.launch.state import Home

    sites = [site for site in file.sites().values() if getattr(site, "count", 1)] if file else []
    return Fleet(Home(store_address(store)), note, {site.backend for site in sites})


def _find(path: Path | None, store: str | None) -> "Fleet":
    """A mistake that has since crept into the file must not keep anyone from ending the fleet."""
    from farflung_services.launch.fleet_file import read_fleet_file
    from farflung_services.launch.state import known_stores

    if not store and not path:
        store = os.environ.get("FARFLUNG_STORE", "").strip()
    if store:
        fleet = _fleet_of(store)
        if not fleet.home.state.jobs:
            raise NotFoundError(f"no fleet was launched from here for {fleet.home.store}; give its file, or --store")
        return fleet
    if path or USUAL_FILE.exists():
        try:
            file = read_fleet_file(path or USUAL_FILE)
        except UsageError as error:
            raise UsageError(f"{error}. Mend it, or give --store{_choices(known_stores())}") from None
        fleet = _fleet_of(file.store, file)
        if fleet.home.state.jobs:
            return _fleet_of(file.store)
        if known_stores(up=True) and not fleet.live():  # the file's store may have been changed since
            others = _choices(known_stores(up=True))
            raise NotFoundError(f"{fleet.home.store} has no fleet, but others are up; give --store{others}")
        return fleet
    stores = known_stores()
    if len(stores) > 1:
        raise UsageError(f"there are several fleets; give a fleet's file, or --store{_choices(stores)}")
    if not stores:
        raise NotFoundError("no fleet was launched from here; start one with `farflung launch fleet.toml`")
    return _fleet_of(stores[0])


def _choices(stores: list[str]) -> str:
    return f" with one of {', '.join(stores)}" if stores else ""


def launch(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="Such as fleet.toml.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the jobs and the plan, and start nothing.")] = False,
    wait_s: Annotated[float, typer.Option(min=0, help="How long to wait for the services and the checks.")] = 3600.0,
    json: JsonOption = False,
) -> None:
    """Start a run's services and learners. Repeating it changes only what the file has changed."""
    from farflung_services.launch.credentials import fingerprint
    from farflung_services.launch.fleet_file import read_fleet_file
    from farflung_services.launch.launcher import OPERATOR_FILE, Launcher

    file = read_fleet_file(path)
    fleet = _fleet_of(file.store, file)
    if dry_run:
        _rehearse(file, fleet, json)
        return
    outcome, home = Launcher(file, fleet, author()).launch(wait_s), fleet.home
    variables, dashboard = home.folder / OPERATOR_FILE, home.state.dashboard
    certificate = fingerprint(home.state.credentials) if dashboard.startswith("https") else None
    if json:
        print(
            dumps(
                {
                    "store": home.store,
                    "dashboard": dashboard or None,
                    "fingerprint": certificate,
                    "variables": str(variables),
                }
                | asdict(outcome)
            )
        )
    else:
        say(f"{len(outcome.started)} jobs started, {len(outcome.kept)} unchanged, {len(outcome.removed)} removed")
        token = f"#token={home.state.credentials['FARFLUNG_ADMIN_TOKEN']}" if sys.stdout.isatty() else ""
        say(
            f"Dashboard: {dashboard}{token}"
            if dashboard
            else "Dashboard: run `farflung admin` here, after the next line"
        )
        if certificate:
            say(f"A browser will warn of its certificate. Check that its SHA-256 fingerprint is {certificate}")
        say(f"For its tokens, and for commands such as `farflung status`:  . {shlex.quote(str(variables))}")
    for name, why in outcome.failed.items():
        note(f"error: {file.groups().get(name, [name])[0]} has not started, since {why}")
    if outcome.failed:
        raise typer.Exit(1)


def _rehearse(file: "FleetFile", fleet: "Fleet", json: bool) -> None:
    from farflung_services.cli.plan import plan_report, print_plan
    from farflung_services.launch.launcher import Launcher

    jobs = [
        {"name": job.name, "backend": job.site.backend, "place": job.site.place, "nodes": job.spec.nodes}
        | {"gpus": job.gpu_count, "spot": job.spot, "text": fleet.backend(job.site.backend).describe(job)}
        for job in Launcher(file, fleet, author(), dry_run=True).wanted()
    ]
    sizes = file.plan_job()
    if json:
        print(dumps({"store": fleet.home.store, "jobs": jobs, "plan": sizes and plan_report(sizes, file.settings)}))
        return
    for job in jobs:
        say(f"# {job['name']}, on {job['backend']}\n{job['text']}")
    if sizes:
        print_plan(sizes, file.settings)
    else:
        say("For an estimate of time, memory and cost, add a [plan] table with parameters, step_s and link_mbps.")


def fleet(
    path: FileArgument = None, store: FleetStore = None, redis: UnusedRedis = None, json: JsonOption = False
) -> None:
    """Show a fleet's jobs beside their learners' states."""
    from farflung_services.launch.overview import overview

    found = _find(path, store)
    status, jobs = overview(found)
    serving = any(job.role == "services" and job.job == "running" for job in jobs)
    dashboard = found.home.state.dashboard or None if serving else None
    if json:
        summary = {"store": found.home.store, "state": status and status.state, "dashboard": dashboard}
        print(dumps(summary | {"jobs": [asdict(job) for job in jobs]}))
        return
    say(f"{found.home.store}: {f'{status.state}, {status.tokens:,} tokens' if status else 'unknown'}")
    if dashboard:
        say(f"Dashboard: {dashboard}")
    rows = [
        (job.name, job.backend, job.place, job.job, job.learner or UNKNOWN, job.host, figure(job.tokens), job.detail)
        for job in jobs
    ]
    say("\n" + columns([("NAME", "BACKEND", "PLACE", "JOB", "LEARNER", "HOST", "TOKENS", ""), *rows], right=[6]))


def logs(
    name: Annotated[str, typer.Argument(help="A learner's name, or services.")],
    path: FileArgument = None,
    tail: Annotated[int | None, whole_option("Only the last lines.", 1)] = None,
    store: FleetStore = None,
    redis: UnusedRedis = None,
    json: JsonOption = False,
) -> None:
    """Print a job's output, over all its restarts."""
    found = _find(path, store)
    jobs = found.home.state.jobs
    if name not in jobs:
        raise NotFoundError(f"the fleet has no job named {name!r}; it has {', '.join(sorted(jobs)) or 'none'}")
    lines = found.log(name, tail and tail << 14).splitlines()[-(tail or 0) :]
    if json:
        print(dumps({"name": name, "lines": lines}))
    elif lines:
        say("\n".join(lines))


def down(
    path: FileArgument = None, store: FleetStore = None, redis: UnusedRedis = None, json: JsonOption = False
) -> None:
    """Let the learners leave, and remove every job. The run stays in its store, and `launch` resumes it."""
    from farflung_services.launch.state import known_stores

    found = _find(path, store)
    with found.home.locked():
        ended = found.down()
    if others := known_stores(up=True):
        note(f"warning: other fleets have not been taken down; to end one, give --store{_choices(others)}")
    if json:
        print(dumps({"store": found.home.store, "removed": ended}))
    else:
        say(f"{len(ended)} jobs have ended, and none is left; the run stays in {found.home.store}")
