"""The commands that read a run."""

import time
from contextlib import closing
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer

from farflung.schema.errors import UnavailableError
from farflung_services.cli.options import JsonOption, RedisOption, StoreOption, UnusedRedis, whole_option
from farflung_services.cli.output import note, say, size, when
from farflung_services.cli.storage import open_ledger

if TYPE_CHECKING:
    from farflung_services.status.observer import Observer

_REFRESH_S = 1.0


def status(
    store: StoreOption = None,
    redis: RedisOption = None,
    json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second until Ctrl-C.")] = False,
) -> None:
    """Show whether the run is healthy, and if not, why."""
    from farflung_services.status.observer import Observer

    with closing(Observer.open(store, redis)) as observer:
        if watch:
            _watch(observer, json)
        else:
            _show(observer, json)


def _show(observer: "Observer", as_json: bool) -> None:
    from rich.console import Console

    from farflung_services.cli.views import status_view
    from farflung_services.status.view import build_status

    found = build_status(observer.observe())
    if not as_json:
        Console().print(status_view(found))
        return
    print(found.model_dump_json(), flush=True)
    for alert in found.warnings:
        if alert.code == "bus_unreachable":
            note(f"warning: {alert.message}")


def _watch(observer: "Observer", as_json: bool) -> None:
    """Outlasts an outage of the store, and meanwhile shows that in place of the last status."""
    from rich.console import Console
    from rich.live import Live

    from farflung_services.cli.views import status_view, text
    from farflung_services.status.view import build_status

    console = Console()
    if as_json or not console.is_terminal:
        while True:
            try:
                _show(observer, as_json)
            except UnavailableError as error:
                note(f"warning: {error}")
            time.sleep(_REFRESH_S)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            try:
                live.update(status_view(build_status(observer.observe())), refresh=True)
            except UnavailableError as error:
                live.update(text(str(error), "bold red"), refresh=True)
            time.sleep(_REFRESH_S)


def history(
    store: StoreOption = None,
    redis: UnusedRedis = None,
    json: JsonOption = False,
    last: Annotated[int | None, whole_option("Only each fragment's last N versions.", 1)] = None,
) -> None:
    """List the commits, oldest first, one a line."""
    from farflung_services.status.history import history as commits
    from farflung_services.status.models import Round

    for entry in map(Round.of, commits(open_ledger(store), last)):
        if json:
            print(entry.model_dump_json())
            continue
        parts = [", ".join(f"{one.learner} {one.share:.0%}" for one in entry.merged) or entry.reason]
        parts += [f"{one.learner} rejected as {one.reason}" for one in entry.rejected]
        parts += [f"{one.learner} {one.guarded}" for one in entry.merged if one.guarded]
        parts += [f"{one.learner} unread: {one.reason}" for one in entry.unread]
        parts += [f"absent: {', '.join(entry.absent)}"] if entry.absent else []
        place = f"fragment {entry.fragment} version {entry.version}"
        say(f"{when(entry.time)}  {place}  {entry.hash[:8]}  {size(entry.update_bytes)}  {'; '.join(parts)}")


def audit(
    store: StoreOption = None,
    redis: UnusedRedis = None,
    json: JsonOption = False,
) -> None:
    """List the admin actions, newest first, one a line."""
    from farflung_services.status.models import AuditEntry

    for entry in map(AuditEntry.of, open_ledger(store).audit()):
        if json:
            print(entry.model_dump_json())
            continue
        weight = "" if entry.weight is None else f"{entry.weight:g}"
        settings = [f"{key}={dumps(value)}" for key, value in entry.settings.items()]
        words = [entry.action, entry.name, weight, *settings, entry.reason and f"({entry.reason})"]
        say(f"{when(entry.time)}  {entry.author}  {' '.join(filter(None, words))}")
