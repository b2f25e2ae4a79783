"""The commands that create, check, clean and export a run. They need the store alone."""

from contextlib import closing
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farflung.core.settings import parse_settings
from farflung_services.cli.options import (
    ConfigOption,
    JsonOption,
    RedisOption,
    SetOption,
    StoreOption,
    UnusedRedis,
    given_settings,
)
from farflung_services.cli.output import note, say, size
from farflung_services.cli.steer import author

if TYPE_CHECKING:
    from farflung.ledger.ledger import Ledger


def open_ledger(store: str | None) -> "Ledger":
    """Finds a wrong store quickly, and then is patient with the right one."""
    from farflung.ledger.ledger import Ledger
    from farflung.transport.store import QUICK

    Ledger.open(store, QUICK)
    return Ledger.open(store)


def init(
    config: ConfigOption = None,
    assignments: SetOption = None,
    store: StoreOption = None,
    redis: UnusedRedis = None,
    json: JsonOption = False,
) -> None:
    """Create a run. Repeating it with the same settings is harmless."""
    from farflung.ledger.ledger import Ledger
    from farflung.transport.store import QUICK
    from farflung.transport.urls import open_store

    settings = parse_settings(given_settings(config, assignments))
    ledger = Ledger.create(open_store(store, QUICK), settings)
    if json:
        print(dumps({"run": ledger.manifest.run, "store": ledger.store.url, "settings": settings.model_dump()}))
    else:
        say(f"run {ledger.manifest.run} is ready in {ledger.store.url}; start `farflung sync`, then the learners")


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Such as model.safetensors.")],
    checkpoint: Annotated[str | None, typer.Option(metavar="NAME", help="A pinned checkpoint instead.")] = None,
    store: StoreOption = None,
    redis: UnusedRedis = None,
) -> None:
    """Write the newest published weights as safetensors, under the model's own names."""
    ledger = open_ledger(store)
    from farflung.ledger.export import export as write

    write(ledger, file, checkpoint)
    say(f"exported {f'checkpoint {checkpoint}' if checkpoint else 'the newest weights'} to {file}")


def verify(store: StoreOption = None, redis: UnusedRedis = None, json: JsonOption = False) -> None:
    """Check every chain, and replay the retained rounds to the same hashes."""
    ledger = open_ledger(store)
    from farflung.ledger.verify import verify as check

    report = check(ledger)
    if json:
        print(dumps({"ok": not report.problems} | asdict(report)))
    else:
        for problem in report.problems:
            note(f"problem: {problem}")
        verdict = "the run is damaged" if report.problems else "the run is sound"
        say(
            f"{verdict}: {report.commits:,} commits and {report.amendments:,} admin records checked, "
            f"{report.replayed:,} rounds replayed"
        )
    if report.problems:
        raise typer.Exit(1)


def gc(store: StoreOption = None, redis: RedisOption = None, json: JsonOption = False) -> None:
    """Delete now the payloads that no reader or checkpoint can need."""
    from farflung_services.admin.observer import Observer

    with closing(Observer.open(store, redis)) as observer:
        heard, timeout_s = observer.listen(), observer.ledger.control().settings.learner_timeout_s
    from farflung.ledger.cleanup import Cleaner
    from farflung.ledger.ledger import Ledger

    cleaner = Cleaner(Ledger.open(store), author())
    if genesis := cleaner.ledger.genesis():
        cleaner.fragments(range(len(genesis.hashes)))
        live = {beat.learner for age_s, beat in heard.learners if age_s < timeout_s and beat.state != "left"}
        cleaner.strays(live if heard.learners else None)  # an empty board may only mean that Redis has restarted
    if heard.problem:
        note(f"warning: {heard.problem}. Learners' saves are all kept, since who is live is unknown")
    if json:
        print(dumps({"objects": cleaner.objects, "bytes": cleaner.bytes}))
    else:
        say(f"deleted {cleaner.objects:,} objects, {size(cleaner.bytes)}")
