"""The commands that read a run's curves and events. They need the store alone."""

import csv
import sys
from collections.abc import Iterator
from contextlib import closing
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farflung.schema.errors import UsageError
from farflung_services.cli.options import JsonOption, StoreOption, UnusedRedis
from farflung_services.cli.output import note, plain, say, when
from farflung_services.cli.storage import open_ledger

if TYPE_CHECKING:
    from farflung_services.status.past import Past

COLUMNS = ("name", "value", "tokens", "time", "source")


def _past(store: str | None) -> "closing[Past]":
    from farflung_services.status.past import Past

    return closing(Past(open_ledger(store)))


def _points(past: "Past", everything: bool) -> Iterator[tuple[str, float, int, float, str]]:
    from farflung.ledger.journal.curves import join_curves
    from farflung_services.status.past import Cursor

    for curves in (join_curves(batch.series) for batch in past.batches(Cursor())) if everything else [past.curves()]:
        for (name, source), rows in curves.items():
            yield from ((name, value, round(tokens), time, source) for time, tokens, value in rows.tolist())


def _cell(value: Any) -> Any:
    """A spreadsheet would take text that starts like a formula for one."""
    return "'" + value if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def metrics(
    store: StoreOption = None,
    redis: UnusedRedis = None,
    json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the points as CSV.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Every stored point, even what a rollback has undone.")
    ] = False,
) -> None:
    """Show the run's curves: the last value of each, or with --json or --csv, their points."""
    if json and as_csv:
        raise UsageError("--json and --csv exclude each other; give one")
    with _past(store) as past:
        if json:
            for point in _points(past, everything):
                print(dumps(dict(zip(COLUMNS, point, strict=True))))
        elif as_csv:
            table = csv.writer(sys.stdout, lineterminator="\n")
            table.writerow(COLUMNS)
            table.writerows(map(_cell, point) for point in _points(past, everything))
        else:
            _summarize(past)


def _summarize(past: "Past") -> None:
    curves = past.curves()
    if not curves:
        note("the run has no curves yet; they begin a few seconds after its first learner joins")
    widths = [max(map(len, column)) for column in zip(*curves, strict=True)]
    for (name, source), rows in curves.items():
        time, tokens, value = rows[-1]
        say(f"{name:<{widths[0]}}  {source:<{widths[1]}}  {value:>12.6g}  at {tokens:,.0f} tokens, {when(time)}")


def events(store: StoreOption = None, redis: UnusedRedis = None, json: JsonOption = False) -> None:
    """List what has happened in the run, oldest first, one event a line."""
    with _past(store) as past:
        for event in past.events():
            if json:
                print(event.model_dump_json(exclude_none=True))
            else:
                say(f"{when(event.time)}  {event.kind:<11}  {' '.join(plain(event.message).splitlines())}")
                for line in (event.detail or "").splitlines():
                    say(f"    | {line}")
