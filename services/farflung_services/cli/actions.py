"""The admin actions. They need the store alone, and no admin service."""

import getpass
import socket
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from farflung.schema.parsing import parse_assignments
from farflung_services.cli.options import JsonOption, RedisOption, StoreOption
from farflung_services.cli.output import note, say

if TYPE_CHECKING:
    from farflung_services.admin.actions import Operator
    from farflung_services.status.models import Receipt

Learner = Annotated[str, typer.Argument(metavar="NAME", help="The learner.")]
Checkpoint = Annotated[str, typer.Argument(metavar="NAME", help="The checkpoint.")]


def author() -> str:
    """Who the audit log names."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


def _act(store: str | None, redis: str | None, as_json: bool, action: Callable[["Operator"], "Receipt"]) -> None:
    from farflung_services.admin.actions import Operator
    from farflung_services.status.observer import Observer

    with closing(Observer.open(store, redis)) as observer:
        receipt = action(Operator(observer, author()))
    if as_json:
        print(receipt.model_dump_json())
        return
    say(receipt.message + ("" if receipt.changed else " (nothing changed)"))
    for warning in receipt.warnings:
        note(f"warning: {warning}")


def pause(name: Learner, store: StoreOption = None, redis: RedisOption = None, json: JsonOption = False) -> None:
    """Hold a learner at its next step. It stays live, and counts for no quorum."""
    _act(store, redis, json, lambda operator: operator.pause(name))


def resume(name: Learner, store: StoreOption = None, redis: RedisOption = None, json: JsonOption = False) -> None:
    """Let a paused or quarantined learner catch up and train again."""
    _act(store, redis, json, lambda operator: operator.resume(name))


def weight(
    name: Learner,
    factor: Annotated[float, typer.Argument(metavar="X", help="0 or more; 1 is the default.")],
    store: StoreOption = None,
    redis: RedisOption = None,
    json: JsonOption = False,
) -> None:
    """Multiply a learner's merge weight. At 0 it trains on, unmerged."""
    _act(store, redis, json, lambda operator: operator.weight(name, factor))


def set_settings(
    assignments: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="Such as quorum=2.")],
    store: StoreOption = None,
    redis: RedisOption = None,
    json: JsonOption = False,
) -> None:
    """Change settings of a live run, all at once or not at all."""
    values = parse_assignments(assignments)
    _act(store, redis, json, lambda operator: operator.set(values))


def stop(store: StoreOption = None, redis: RedisOption = None, json: JsonOption = False) -> None:
    """End the run after a last merge of the work that is still out."""
    _act(store, redis, json, lambda operator: operator.stop())


def checkpoint(
    name: Checkpoint, store: StoreOption = None, redis: RedisOption = None, json: JsonOption = False
) -> None:
    """Pin the current version of all fragments, without stopping anyone."""
    _act(store, redis, json, lambda operator: operator.checkpoint(name))


def unpin(name: Checkpoint, store: StoreOption = None, redis: RedisOption = None, json: JsonOption = False) -> None:
    """Forget a checkpoint, so that clean-up may delete its payloads."""
    _act(store, redis, json, lambda operator: operator.unpin(name))


def rollback(name: Checkpoint, store: StoreOption = None, redis: RedisOption = None, json: JsonOption = False) -> None:
    """Return the run to a checkpoint. Live learners follow. It reopens a run that has ended."""
    _act(store, redis, json, lambda operator: operator.rollback(name))
