"""`farflung runs`: the runs under a prefix."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from json import dumps
from typing import Annotated, Any

import typer

from farflung.schema.errors import CorruptError, FarflungError, NotFoundError, UnavailableError
from farflung_services.cli.options import JsonOption, RedisOption
from farflung_services.cli.output import UNKNOWN, columns, figure, note, say, when

_AT_ONCE = 8
_FIELDS = ("store", "run", "state", "reason", "created", "last_commit", "tokens", "total_tokens", "checkpoints")


def _describe(url: str, redis: str | None) -> dict[str, Any] | None:
    """None if it is no run after all."""
    from farflung.transport.urls import open_store
    from farflung_services.status.observer import Observer
    from farflung_services.status.view import build_status

    try:
        with closing(Observer.open(url, redis)) as observer:
            seen = observer.observe()
    except UnavailableError:
        raise
    except FarflungError as error:
        if isinstance(error, CorruptError | NotFoundError) and not {"admin", "commits"} & {*open_store(url).folders()}:
            return None  # somebody's file of the same name
        return dict.fromkeys(_FIELDS) | {"store": url, "state": "unreadable", "reason": str(error)}
    status, last = build_status(seen), max((head.time for head in seen.heads if head.version), default=None)
    values = (url, status.run, status.state, status.reason, seen.manifest.time, last, status.tokens)
    return dict(zip(_FIELDS, (*values, status.total_tokens, len(status.checkpoints)), strict=True))


def runs(
    prefix: Annotated[str, typer.Argument(metavar="PREFIX", help="s3://bucket/prefix or a directory.")],
    redis: RedisOption = None,
    json: JsonOption = False,
) -> None:
    """List the runs at or below a prefix."""
    from farflung.ledger.inventory import find_runs
    from farflung.transport.store.interface import QUICK
    from farflung.transport.urls import open_store

    top = open_store(prefix, QUICK)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = list(filter(None, pool.map(partial(_describe, redis=redis), find_runs(top))))
    rows: list[tuple[str, ...]] = [("store", "state", "tokens", "budget", "checkpoints", "created", "last commit")]
    for run in found:
        if json:
            print(dumps(run))
        elif run["state"] == "unreadable":
            note(f"warning: {run['store']}: {run['reason']}")
        counts = (figure(run[field]) for field in ("tokens", "total_tokens", "checkpoints"))
        times = (when(run[field]) if run[field] else UNKNOWN for field in ("created", "last_commit"))
        rows.append((run["store"], run["state"], *counts, *times))
    if not found:
        note(f"there is no run at or below {top.url}")
    elif not json:
        say(columns(rows, right=(2, 3, 4)))
