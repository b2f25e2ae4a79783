"""The commands that list a run's checkpoints, and start another run from one. They need the store alone."""

from contextlib import closing
from dataclasses import asdict
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer

from farflung.schema.errors import UsageError
from farflung_services.cli.actions import author
from farflung_services.cli.options import ConfigOption, JsonOption, SetOption, StoreOption, UnusedRedis, given_settings
from farflung_services.cli.output import columns, figure, note, say, when
from farflung_services.cli.storage import open_ledger

if TYPE_CHECKING:
    from farflung_services.status.checkpoints import Listed


def checkpoints(store: StoreOption = None, redis: UnusedRedis = None, json: JsonOption = False) -> None:
    """List the checkpoints with their time, tokens and metrics, oldest first."""
    from farflung_services.status.checkpoints import list_checkpoints
    from farflung_services.status.past import Past

    ledger = open_ledger(store)
    with closing(Past(ledger)) as past:
        listed = list_checkpoints(ledger, past)
    if not listed:
        note("the run has no checkpoints yet; pin one with `farflung checkpoint NAME`")
    elif json:
        print(*(dumps(asdict(one)) for one in listed), sep="\n")
    else:
        _tabulate(listed)


def _tabulate(listed: "list[Listed]") -> None:
    metrics = sorted({name for one in listed for name in one.evaluated})
    rows = [("name", "time", "tokens", "training loss", *metrics, "kept", "also named")]
    for one in listed:
        figures = (
            figure(one.tokens),
            figure(one.loss, ".4f"),
            *(figure(one.evaluated.get(name), ".5g") for name in metrics),
        )
        kept = "for good" if not one.automatic else "while best" if one.best else "for now"
        rows.append((one.name, when(one.time), *figures, kept, ", ".join(one.best)))
    say(columns(rows, right=range(2, 4 + len(metrics))))
    others = (
        "The others are an evaluator's, for these very weights." if metrics else "To compare them, run an evaluator."
    )
    note(f"The training loss is the learners' mean over the minute before, on their own batches. {others}")


def fork(
    new_store: Annotated[str, typer.Argument(metavar="NEW_STORE", help="Where the new run goes.")],
    checkpoint: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the newest version.")] = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    store: StoreOption = None,
    redis: UnusedRedis = None,
    json: JsonOption = False,
) -> None:
    """Start a new, independent run with this one's weights, outer state and token count."""
    from farflung.transport.urls import open_store

    if not new_store.strip():
        raise UsageError("NEW_STORE is empty; give s3://bucket/prefix or a directory")
    changes, source, target = given_settings(config, assignments), open_ledger(store), open_store(new_store)
    from farflung.ledger.fork import fork as make

    ledger = make(source, target, checkpoint, changes, author())
    control, run, tokens = ledger.control(), ledger.manifest.run, ledger.require_genesis().work.tokens
    if json:
        settings = control.settings.model_dump()
        print(dumps({"run": run, "store": target.url, "tokens": tokens, "settings": settings}))
    else:
        say(f"run {run} is ready in {target.url} at {tokens:,} tokens; start `farflung sync`, then the learners")
    if (budget := control.settings.total_tokens) and tokens >= budget:
        note(f"warning: its budget of {budget:,} tokens is spent; raise it there with `farflung set total_tokens=N`")
