"""The commands that run a whole stack on this machine."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farflung.schema.errors import NotFoundError
from farflung.schema.settings import parse_settings
from farflung_services.cli.options import (
    ConfigOption,
    DataOption,
    JsonOption,
    RedisOption,
    SetOption,
    StoreOption,
    given_settings,
    whole_option,
)
from farflung_services.cli.output import note, say
from farflung_services.cli.serve import ADMIN_PORT
from farflung_services.cli.storage import how_it_ended

if TYPE_CHECKING:
    from farflung.ledger.ledger import Ledger

UP_FOLDER = Path("farflung-run")
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="The dashboard's port; a free one if it is taken.")]


def demo(
    learners: Annotated[int, whole_option("Learner processes.", 1, 64)] = 3,
    data: DataOption = None,
    chaos: Annotated[bool, typer.Option("--chaos", help="Kill and restart learners, synchronizers and bus.")] = False,
    tokens: Annotated[int | None, whole_option("Train on this many tokens.", 1)] = None,
    assignments: SetOption = None,
    store: StoreOption = None,
    redis: RedisOption = None,
    port: PortOption = ADMIN_PORT,
    json: JsonOption = False,
) -> None:
    """Train a small GPT with several learners on this machine. It needs no server and no download."""
    from rich.console import Console

    from farflung.transport.urls import redis_url, store_url
    from farflung_services.cli.show import Show, summarize
    from farflung_services.local.demo import Plan, run_demo

    settings = given_settings(None, assignments) | ({"total_tokens": tokens} if tokens else {})
    console = Console(stderr=json)
    with Show(console) as show:
        result = run_demo(Plan(learners, data, chaos, settings, store_url(store), redis_url(redis), port), show)
    summarize(result, console)
    if json:
        print(result.model_dump_json())


def open_local_run(
    store: str | None, redis: str | None, given: dict[str, Any], defaults: dict[str, Any] | None = None
) -> tuple["Ledger", Path]:
    """The run, and the folder for its logs. It is created if there is none, and only then do `defaults` count."""
    from farflung.ledger.ledger import Ledger
    from farflung.transport.store.interface import QUICK
    from farflung.transport.urls import open_store, store_url
    from farflung_services.local.stack import require_bus

    settings, place = parse_settings(given), open_store(store_url(store) or UP_FOLDER, QUICK)
    if redis:
        require_bus(redis)
    try:
        ledger = Ledger(place)
    except NotFoundError:
        ledger = Ledger.create(place, parse_settings((defaults or {}) | given))
    else:
        as_created = {key: getattr(ledger.manifest.settings, key) for key in defaults or () if key not in given}
        ledger = Ledger.create(place, settings.model_copy(update=as_created)) if given else ledger
    return ledger, (UP_FOLDER if "://" in place.url else Path(place.url)).absolute() / "logs"


def up(
    config: ConfigOption = None,
    assignments: SetOption = None,
    store: StoreOption = None,
    redis: RedisOption = None,
    port: PortOption = ADMIN_PORT,
    bus_port: Annotated[int, typer.Option(min=0, max=65535, help="The embedded bus's port; 0 picks one.")] = 0,
) -> None:
    """Run a bus, a synchronizer and the admin service for your own script, until Ctrl-C."""
    from farflung.transport.redaction import redact
    from farflung.transport.urls import redis_url
    from farflung_services.local.stack import local_stack
    from farflung_services.local.supervisor import FARFLUNG

    redis = redis_url(redis)
    ledger, logs = open_local_run(store, redis, given_settings(config, assignments))
    with local_stack(ledger, redis, logs, port, bus_port, keep_token=True) as stack:
        stack.spawn("sync", *FARFLUNG, "sync", "--linger")
        say(f"# Dashboard: {stack.dashboard}")
        say(f"export FARFLUNG_STORE={shlex.quote(ledger.store.url)}")
        if stack.redis == redact(stack.redis):
            say(f"export FARFLUNG_REDIS={shlex.quote(stack.redis)}")
        else:
            say("# Set FARFLUNG_REDIS to the URL that you gave. It may hold a secret, so it is not printed.")
        if stack.tokens.generated:
            say(f"export FARFLUNG_ADMIN_TOKEN={stack.tokens.admin}")
        note(f"Paste those lines into another shell, and start your script there. Logs: {logs}. Ctrl-C stops.")
        if ended := how_it_ended(ledger):
            note(f"warning: {ended}, or give another --store")
        while True:
            for child in stack.children:
                if news := child.tend():
                    note(f"warning: {news}")
            time.sleep(0.5)
