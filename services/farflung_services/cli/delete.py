"""`farflung delete`: remove one run from its store and from Redis."""

import sys
from contextlib import suppress
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer

from farflung.schema import keys
from farflung.schema.errors import ConflictError, CorruptError, FarflungError, UnavailableError, UsageError
from farflung_services.cli.options import JsonOption, RedisOption, StoreOption
from farflung_services.cli.output import note, say, size
from farflung_services.cli.storage import open_ledger

if TYPE_CHECKING:
    from farflung.ledger.channel import Channel
    from farflung.ledger.ledger import Ledger
    from farflung.transport.store.interface import Entry

SETTLE_S = 5.0
"""By then, every process has noticed that its run is gone."""


def delete(
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even if it seems live. Its processes then stop.")] = False,
    store: StoreOption = None,
    redis: RedisOption = None,
    json: JsonOption = False,
) -> None:
    """Delete the run for good: its weights, checkpoints, records and Redis keys."""
    from farflung.ledger.removal import has_remains, remove_objects
    from farflung.transport.store.interface import QUICK
    from farflung.transport.urls import open_store, redis_url

    run, place = None, open_store(store)
    if has_remains(open_store(store, QUICK)):
        if not yes:
            _confirm(f"the remains of a run in {place.url}")
        deleted = remove_objects(place)
    else:
        ledger = open_ledger(store)
        run, deleted = ledger.manifest.run, _delete_run(ledger, redis_url(redis), yes, force)
    with suppress(FarflungError):
        if place.retention():
            note("warning: the bucket keeps deleted objects, and bills them; `farflung doctor` names the setting")
    objects, stored = len(deleted), sum(entry.size for entry in deleted)
    if json:
        print(dumps({"run": run, "store": place.url, "objects": objects, "bytes": stored}))
    else:
        say(f"deleted the run in {place.url}: {objects:,} objects, {size(stored)}")


def _delete_run(ledger: "Ledger", url: str | None, yes: bool, force: bool) -> "list[Entry]":
    from farflung.ledger.channel import ANNOUNCEMENTS, DISMISSALS, LEARNERS, PROGRESS, SYNCHRONIZERS, Channel
    from farflung.ledger.inventory import own_objects
    from farflung.ledger.removal import heard_at_work, remove_objects
    from farflung.transport.bus.redis_bus import RedisBus

    def forget() -> None:
        if bus:
            bus.forget(PROGRESS, ANNOUNCEMENTS, LEARNERS, SYNCHRONIZERS, DISMISSALS)
            bus.forget_all()

    store, bus = ledger.store, RedisBus(url, ledger.fence.namespace) if url else None
    try:
        if bus:
            bus.tail(PROGRESS)
    except UnavailableError as error:
        if not force and not _finished(ledger):
            raise UnavailableError(
                f"{error}. Nothing is deleted; if that Redis is gone for good, add --force"
            ) from None
        bus = None
    channel = Channel(bus) if bus else None
    if not yes:
        if not force:
            _require_idle(ledger, channel)
        _confirm(f"the run in {store.url} with all its checkpoints ({size(sum(e.size for e in own_objects(store)))})")
    if not force:
        _require_idle(ledger, channel)  # the question may have stood for hours
    lingering = force and not channel
    with suppress(CorruptError):
        lingering = lingering or bool(channel and heard_at_work(ledger, channel))
    forget()  # first, since the manifest is what says where the keys are
    ledger.fence.check()
    store.delete([keys.MANIFEST])
    deleted = remove_objects(store)
    if lingering:
        ledger.runtime.sleep(SETTLE_S)
        deleted += remove_objects(store)
    forget()
    if bus:
        bus.close()
    else:
        note("warning: no Redis answered or was given, so the run's keys stay there, if it has any")
    return deleted


def _finished(ledger: "Ledger") -> bool:
    with suppress(CorruptError):
        return (genesis := ledger.genesis()) is not None and ledger.control().finished(len(genesis.hashes))
    return False


def _require_idle(ledger: "Ledger", channel: "Channel | None") -> None:
    from farflung.ledger.inventory import own_objects
    from farflung.ledger.removal import QUIET_S, heard_at_work, unexplained_write_s

    if _finished(ledger):
        return
    if channel and (names := heard_at_work(ledger, channel)):
        who = ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
        raise ConflictError(f"the run is live ({who}); end it with `farflung stop`, or end those processes, first")
    if (age_s := unexplained_write_s(ledger, channel, own_objects(ledger.store))) is not None:
        raise ConflictError(
            f"the run seems live, since its store was written {age_s:.0f} s ago; end it with `farflung stop`, "
            f"wait until it has been quiet for {QUIET_S:.0f} s, or add --force"
        )


def _confirm(what: str) -> None:
    note(f"This deletes {what}, and cannot be undone. Go on? [y/N]")
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        raise UsageError("nothing is deleted, since nobody answered; in a script, add --yes")
    if answer.strip().lower() not in ("y", "yes"):
        note("nothing is deleted")
        raise typer.Exit(1)
