"""Writing a run's weights as files that other tools load: a state dict, a Hugging Face model, or a PEFT adapter."""

import logging
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from farflung.ledger.checkpoints import published
from farflung.ledger.export.files import Draft, is_for_torch, refuse_older_weights
from farflung.ledger.export.spill import Spill
from farflung.ledger.export.targets import plan_export
from farflung.ledger.journal.scores import resolve
from farflung.ledger.ledger import Ledger
from farflung.ledger.weights import PublishedModel, read_model
from farflung.numerics.state_dicts import unpack_tree
from farflung.schema.errors import FarflungError, UsageError

log = logging.getLogger(__name__)


def export(ledger: Ledger, path: Path, checkpoint: str | None = None, dtype: str | None = None) -> PublishedModel:
    """Write the newest published weights, or a checkpoint's. A path that does not name a weights file gets a folder.

    A fragment holds tensors from all over the model, so they wait on disk until their file is written.
    """
    if re.match(r"\w\w+:/", str(path)):
        raise UsageError("an export goes to a local path, not a URL; to upload it, export to - and pipe that on")
    genesis, checkpoint = ledger.require_genesis(), checkpoint and resolve(ledger, checkpoint)
    names_a_file = path.suffix.lower() == ".safetensors" or is_for_torch(path) or os.path.exists(path)
    as_folder = os.path.isdir(path) or not names_a_file
    folder, plan = path if as_folder else path.parent, plan_export(ledger, None if as_folder else path.name, dtype)
    outdated = refuse_older_weights(folder, plan.weights)
    published(ledger, checkpoint)  # so that a wrong name leaves no folder behind
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
            spill = Spill(Path(scratch, "spill"), genesis.layout.tensors, plan)
            found = read_model(ledger, checkpoint, spill.wanted, spill.put)
            extra = {} if plan.adapters else _extra_state(found.extra_state, path, as_folder)
            origin = {"run": genesis.run, "checkpoint": checkpoint}
            draft = Draft(Path(scratch, "draft"), origin | {"versions": list(found.versions), "tokens": found.tokens})
            for name, data in plan.others.items():
                draft.write_bytes(name, data)
            for number, (name, views) in enumerate(plan.weights.items(), 1):
                draft.write_weights(name, spill.take(views) | (extra if number == len(plan.weights) else {}))
            if len(plan.weights) > 1 and not plan.adapters:
                draft.write_index()
            draft.move_to(folder)
        for file in outdated:
            file.unlink()
    except (OSError, SafetensorError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FarflungError(f"cannot write {path}: {cause}; choose a writable path with enough room") from error
    if ignored := genesis.layout.ignored:
        log.warning("%s lacks the tensors that match ignore=%r, which are each learner's own", path, list(ignored))
    return found


def _extra_state(packed: Mapping[str, bytes], path: Path, folder: bool) -> dict[str, Any]:
    """As much as the file can hold. A folder has no other form, so it goes without the rest."""
    extra = {name: unpack_tree(data) for name, data in packed.items()}
    others = [name for name, value in extra.items() if not isinstance(value, Tensor)]
    if not others or (is_for_torch(path) and not folder):
        return extra
    problem = f"the extra state {others[0]!r} is not a tensor, so safetensors cannot hold it; export to a .pt file"
    if not folder:
        raise UsageError(problem)
    log.warning("%s", problem)
    return {name: value for name, value in extra.items() if name not in others}
