"""Starting from a save: a learner's own after a restart, or a peer's optimizer for a newcomer."""

import logging
from collections.abc import Callable

from farflung.learner.checkpoint.optimizer_parts import OptimizerParts
from farflung.ledger.ledger import UNREADABLE, Ledger
from farflung.ledger.saves import newest_first
from farflung.schema import keys
from farflung.schema.errors import AccessError, CorruptError, ModelMismatchError
from farflung.schema.records import OptimizerSave, Save
from farflung.schema.wire import pack
from farflung.transport.store.interface import MissingError

log = logging.getLogger(__name__)

_CHASES = 3
_CANDIDATES = 8


def own_save(ledger: Ledger, name: str) -> Save | None:
    for entry in newest_first(ledger.saves(keys.saves(name)), "state"):
        try:
            if save := ledger.read(entry.key, Save):
                return save
        except CorruptError as error:
            log.warning("skipping a save: %s", error)
    return None


def restore_optimizer(
    ledger: Ledger, parts: OptimizerParts, prefix: str, between_parts: Callable[[], None]
) -> str | None:
    """Load the newest optimizer save under `prefix` that fits, and return whose it was."""
    for _ in range(_CHASES):
        replaced = False
        for entry in newest_first(ledger.saves(prefix), "optimizer")[:_CANDIDATES]:
            try:
                save = ledger.read(entry.key, OptimizerSave)
                if save is None:
                    raise MissingError(entry.key)
                if save.signature == parts.replica.signature:
                    _load(parts, save, between_parts)
                    return keys.learner_of_save(entry.key)
            except MissingError:
                replaced = True  # by its owner's next save, while we read it
            except (AccessError, CorruptError, ModelMismatchError) as error:
                log.warning("skipping the optimizer save %s: %s", entry.key, error)
        if not replaced:
            break
    return None


def _load(parts: OptimizerParts, save: OptimizerSave, between_parts: Callable[[], None]) -> None:
    parts.expect(pack(save))
    try:
        for first in range(0, len(save.bundle.parts), len(parts.replica.carriers)):
            between_parts()
            parts.download(first)
    except UNREADABLE:
        parts.install(False)
        raise
    parts.install(True)
