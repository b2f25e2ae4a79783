"""`farflung run`: an unchanged command as a learner."""

import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from farflung.integrations import auto
from farflung.schema.errors import FarflungError, UsageError
from farflung.schema.wire import check_name
from farflung_services.cli.local import PortOption, open_local_run
from farflung_services.cli.options import (
    ConfigOption,
    RedisOption,
    SetOption,
    StoreOption,
    given_settings,
    whole_option,
)
from farflung_services.cli.output import note
from farflung_services.cli.serve import ADMIN_PORT
from farflung_services.cli.storage import how_it_ended

SYNCHRONIZER_STOP_S = 15.0


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="As you would type it without Farflung.")
    ],
    store: StoreOption = None,
    redis: RedisOption = None,
    name: Annotated[str | None, typer.Option(help="Stable across restarts. Default: $FARFLUNG_LEARNER.")] = None,
    learners: Annotated[int | None, whole_option("Run so many copies here, with all that a run needs.", 1, 64)] = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    port: PortOption = ADMIN_PORT,
    tokens_per_step: Annotated[int | None, whole_option("Of one rank, if a plain loop's cannot be counted.", 1)] = None,
) -> None:
    """Make a training command a learner, without a change to it."""
    from farflung_services.local.command import end_as

    settings = given_settings(config, assignments)
    if learners and name is not None:
        raise UsageError("--learners names them learner-1, learner-2 and so on; leave --name out")
    if settings and not learners:
        raise UsageError("settings belong to the run, and not to one learner; use `farflung set`, or add --learners")
    env = dict(os.environ) | ({auto.TOKENS: str(tokens_per_step)} if tokens_per_step else {})
    with tempfile.TemporaryDirectory(prefix="farflung-run-") as folder:
        if learners:
            status = _run_here(command, env, Path(folder), learners, settings, store, redis, port)
        else:
            status = _run_one(command, env, Path(folder), store, redis, name)
    end_as(status)


def _run_one(
    words: Sequence[str], env: dict[str, str], folder: Path, store: str | None, redis: str | None, name: str | None
) -> int:
    from farflung.transport.urls import redis_url, store_url
    from farflung_services.local.command import Command, passing_signals_on

    name = env.get("FARFLUNG_LEARNER", "").strip() or None if name is None else check_name(name, "learner name")
    given = {
        "FARFLUNG_STORE": _absolute(store_url(store)),
        "FARFLUNG_REDIS": redis_url(redis),
        "FARFLUNG_LEARNER": name,
    }
    env |= {variable: value for variable, value in given.items() if value}
    if not given["FARFLUNG_STORE"]:
        raise UsageError("no run is named; give --store or set FARFLUNG_STORE, or start one here with --learners 2")
    claims = _claims(env["FARFLUNG_STORE"], name)
    commands: list[Command] = []
    with passing_signals_on(commands) as signals:
        commands.append(command := Command(words, env, folder / "report"))
        command.process.wait()
    status = command.finish(was_told=bool(signals))
    # Under srun or ssh, every rank may have been on another machine.
    if status == 0 and not signals and not command.has_joined and _claims(env["FARFLUNG_STORE"], name) <= claims:
        raise FarflungError(auto.NOT_JOINED)
    return status


def _absolute(url: str | None) -> str | None:
    """The command may change its directory."""
    return url if not url or "://" in url else str(Path(url).expanduser().absolute())


def _claims(store: str, name: str | None) -> int:
    """How many processes have joined under this name, or without one under any. The learner reports a bad store."""
    from farflung.transport.store.interface import QUICK
    from farflung.transport.urls import open_store

    try:
        claim = re.compile(rf"claims/{re.escape(name) if name else '[^/]+'}@\d+")
        return sum(bool(claim.fullmatch(entry.key)) for entry in open_store(store, QUICK).entries("claims/"))
    except FarflungError:
        return 0


def _run_here(
    words: Sequence[str],
    env: dict[str, str],
    folder: Path,
    count: int,
    settings: dict[str, Any],
    store: str | None,
    redis: str | None,
    port: int,
) -> int:
    from farflung.transport.urls import redis_url
    from farflung_services.local.copies import run_copies
    from farflung_services.local.stack import local_stack
    from farflung_services.local.supervisor import FARFLUNG

    redis = redis_url(redis)
    ledger, logs = open_local_run(store, redis, settings, {"start_learners": count})
    place = shlex.quote(ledger.store.url)
    if not ledger.control().started and (wanted := ledger.control().settings.start_learners) > count:
        raise UsageError(f"the run in {place} waits for {wanted} learners; start as many, or give another --store")
    with local_stack(ledger, redis, logs, port, keep_token=True) as stack:
        synchronizer = stack.spawn("sync", *FARFLUNG, "sync", "--linger")
        note(f"farflung: the run is in {place}. Dashboard: {stack.dashboard}")
        if ended := how_it_ended(ledger):
            note(f"farflung: warning: {ended}, or give another --store")
        env |= {"FARFLUNG_STORE": ledger.store.url, "FARFLUNG_REDIS": stack.redis}
        status = run_copies(stack, words, env, count, folder, lambda text: note(f"farflung: {text}"))
        synchronizer.stop(SYNCHRONIZER_STOP_S)
    if ledger.genesis():
        note(f"farflung: the run is in {place}. To take its model out: farflung export --store {place} model/")
    return status
