"""Why a learner's process has ended, where it could not say so in its goodbye. Whoever knows first writes it down."""

import traceback
from contextlib import suppress

from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.errors import CorruptError, FarflungError
from farflung.schema.journal import LONGEST_DETAIL, Cause, Ending
from farflung.schema.wire import pack
from farflung.transport.redaction import scrub


def read_ending(ledger: Ledger, learner: str, incarnation: int) -> Ending | None:
    with suppress(CorruptError):
        return ledger.read(keys.ending(learner, incarnation), Ending)
    return None


def record_ending(ledger: Ledger, learner: str, incarnation: int, cause: Cause, what: str, detail: str = "") -> None:
    """`what` follows the learner's name in a sentence."""
    ending = Ending(
        incarnation=incarnation,
        time=ledger.runtime.wall(),
        cause=cause,
        what=scrub(what)[:300],
        detail=scrub(detail)[-LONGEST_DETAIL:],
    )
    with suppress(FarflungError, NotImplementedError):  # it then counts as lost
        ledger.fence.check()
        ledger.store.create(key := keys.ending(learner, incarnation), pack(ending))
        ledger.fence.wrote(key)
        ledger.fence.check()


def describe_error(error: BaseException, rank: int) -> tuple[Cause, str, str]:
    if isinstance(error, KeyboardInterrupt):
        return "preempted", "was interrupted", ""
    summary = " ".join(f"{type(error).__name__}: {error}".split())
    return "crashed", f"crashed on rank {rank}, with {summary}", "".join(traceback.format_exception(error)).rstrip()
