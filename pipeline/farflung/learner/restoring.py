"""Starting from a save: a learner's own after a restart, or a peer's optimizer for a newcomer."""

import logging
from collections.abc import Callable

from farflung.core import keys
from farflung.core.errors import CorruptError, ModelMismatchError
from farflung.core.records import OptimizerSave, Save
from farflung.core.wire import pack
from farflung.learner.body import Body
from farflung.ledger import bundles
from farflung.ledger.ledger import Ledger
from farflung.transport.store import MissingError

log = logging.getLogger(__name__)

_CHASES = 3
_CANDIDATES = 8


def own_save(ledger: Ledger, name: str) -> Save | None:
    for entry in reversed(ledger.store.entries(keys.saves(name))):
        try:
            if entry.key.endswith(".state") and (save := ledger.read(entry.key, Save)):
                return save
        except CorruptError as error:
            log.warning("skipping a save: %s", error)
    return None


def restore_optimizer(ledger: Ledger, body: Body, prefix: str, between_parts: Callable[[], None]) -> str | None:
    """Load the newest optimizer save under `prefix` that fits, and return whose it was."""
    for _ in range(_CHASES):
        entries = [entry for entry in ledger.store.entries(prefix) if entry.key.endswith(".optimizer")]
        replaced = False
        for entry in sorted(entries, key=lambda entry: (entry.modified, entry.key), reverse=True)[:_CANDIDATES]:
            try:
                save = ledger.read(entry.key, OptimizerSave)
                if save is None:
                    raise MissingError(entry.key)
                if save.signature == body.optimizers.signature:
                    _load(ledger, body, save, between_parts)
                    return entry.key.removeprefix(keys.SAVES).partition("@")[0]
            except MissingError:
                replaced = True  # by its owner's next save, while we read it
            except (CorruptError, ModelMismatchError) as error:
                log.warning("skipping the optimizer save %s: %s", entry.key, error)
        if not replaced:
            break
    return None


def _load(ledger: Ledger, body: Body, save: OptimizerSave, between_parts: Callable[[], None]) -> None:
    body.expect_optimizer(pack(save))
    try:
        for part in save.bundle.parts:
            between_parts()
            flats = bundles.read_part(ledger, save.bundle, part)
            body.write_optimizer([(piece.tensor, piece.start, piece.stop) for piece in part.pieces], flats=flats)
    except (MissingError, CorruptError):
        body.install_optimizer(None)
        raise
    body.install_optimizer(pack(save))
