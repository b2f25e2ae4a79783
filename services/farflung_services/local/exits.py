"""Telling a run how a learner's command has ended. Only the process that started it knows that."""

import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from farflung.integrations import auto
from farflung.schema.errors import FarflungError
from farflung.schema.journal import LONGEST_DETAIL, Cause
from farflung.transport.redaction import scrub

_SIGNALS = {int(number): number.name for number in signal.Signals}


def in_words(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({_SIGNALS.get(-status, 'unknown')})"


def report_exit(
    store: str | None, report: Path, name: str | None, status: int, lines: Iterable[str], was_told: bool
) -> None:
    """Of a failure. `was_told` says whether the command had been asked to end."""
    from farflung.ledger.endings import read_ending, record_ending
    from farflung.ledger.journal.writer import JournalWriter
    from farflung.ledger.ledger import Ledger
    from farflung.transport.store.interface import QUICK

    name, incarnation = auto.learner_in(report) or (name, 0)
    if not status or not name:
        return
    cause: Cause = "preempted" if was_told or status in (-signal.SIGTERM, 128 + signal.SIGTERM) else "crashed"
    output = scrub("\n".join(lines))[-LONGEST_DETAIL:]
    with suppress(FarflungError):
        ledger = Ledger.open(store, QUICK)
        if incarnation and cause == "crashed":
            record_ending(ledger, name, incarnation, cause, in_words(status), output)
        known = read_ending(ledger, name, incarnation)
        writer = JournalWriter(ledger, "learner")
        message = f"the command of {name} {in_words(status)}"
        writer.event("exited", message, name, cause=known.cause if known else cause, detail=output)
        writer.flush()
