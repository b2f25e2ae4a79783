"""Writing a run's weights as files that other tools load: a state dict, a Hugging Face model, or a PEFT adapter."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from farflung.ledger.ledger import Ledger
from farflung.ledger.weights import PublishedModel, read_model
from farflung.numerics.state_dicts import unpack_tree
from farflung.schema.errors import FarflungError, UsageError
from farflung.schema.layout import TensorSpec

log = logging.getLogger(__name__)

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
"""Files that people open with `torch.load`."""

_ADAPTER = re.compile(r"\.default(?=\.|$)")
_PEFT_RENAMES = (
    (re.compile(r"^prompt_encoder\.default\.embedding\.weight$"), "prompt_embeddings"),
    (re.compile(r"\.modules_to_save\.default(?=\.)"), ""),
    (re.compile(r"(?<=\.lora_magnitude_vector)\.default\.weight$"), ""),
    (re.compile(r"\.default(?=(\.[^.]+)?$)"), ""),
)


def export(ledger: Ledger, path: Path, checkpoint: str | None = None) -> PublishedModel:
    """Write the newest published weights, or a checkpoint's. A directory, or a path with no suffix, gets a folder."""
    genesis = ledger.require_genesis()
    specs = genesis.layout.tensors
    names = {name: spec.name for spec in specs for name in (spec.name, *spec.aliases)}
    texts: dict[str, str] = {}
    folder = os.path.isdir(path) or (not path.suffix and not os.path.exists(path))
    adapter = folder and "adapter_config.json" in genesis.files
    if folder:
        if adapter:
            names = _adapter_names(specs)
        # A config.json beside an adapter would pass the folder off as a whole model.
        texts = {name: text for name, text in genesis.files.items() if not adapter or name == "adapter_config.json"}
        path /= "adapter_model.safetensors" if adapter else "model.safetensors"
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"cannot write {path}: it is not a regular file; choose another path")
    found = read_model(ledger, checkpoint)
    state = {name: found.weights[source] for name, source in names.items()}
    if not adapter:
        state |= _extra_state(found.extra_state, path, folder)
    origin = {"run": genesis.run, "checkpoint": checkpoint, "versions": list(found.versions), "tokens": found.tokens}
    save = _save_for_torch if path.suffix.lower() in TORCH_SUFFIXES else _save_safetensors
    try:
        _write(path, partial(save, state, origin), texts)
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
    if not others or path.suffix.lower() in TORCH_SUFFIXES:
        return extra
    problem = f"the extra state {others[0]!r} is not a tensor, so safetensors cannot hold it; export to a .pt file"
    if not folder:
        raise UsageError(problem)
    log.warning("%s", problem)
    return {name: value for name, value in extra.items() if name not in others}


def _save_for_torch(state: Mapping[str, Any], origin: Mapping[str, Any], path: Path) -> None:
    """A state dict and nothing else, so that it loads strictly. Its origin goes where PyTorch keeps its own notes."""
    saved = OrderedDict(state)
    vars(saved)["_metadata"] = {"farflung": dict(origin)}
    with path.open("wb") as file:
        try:
            torch.save(saved, file)
        except RuntimeError as error:  # closing the archive fails too, and hides why the write did
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _save_safetensors(state: Mapping[str, Tensor], origin: Mapping[str, Any], path: Path) -> None:
    tensors, used = {}, set()
    for name, tensor in state.items():
        tensors[name] = tensor.clone() if id(tensor) in used else tensor  # it refuses tensors that share memory
        used.add(id(tensor))
    save_file(tensors, path, metadata={"format": "pt", "farflung": json.dumps(origin)})


def _adapter_names(specs: Sequence[TensorSpec]) -> dict[str, str]:
    """The run's name for each tensor that PEFT would save, by the name that PEFT would give it."""
    names = {}
    for spec in specs:
        for name in (spec.name, *spec.aliases):
            if (spec.role != "trainable" and not _ADAPTER.search(name)) or ".original_module." in name:
                continue
            saved = next((old.sub(new, name) for old, new in _PEFT_RENAMES if old.search(name)), name)
            if saved.startswith("prompt_encoder."):
                raise UsageError(
                    "PEFT saves the output of this adapter's prompt encoder, which only the model can compute; "
                    "call farflung.load(model) and then model.save_pretrained(), or export to a .safetensors file"
                )
            names[saved] = spec.name
    return names


def _write(path: Path, save: Callable[[Path], None], texts: Mapping[str, str]) -> None:
    """`save` the tensors at `path` and the texts beside it. Nothing is replaced until all of it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        staged, ordinary = Path(folder, path.name), Path(folder, ".mode")
        save(staged)
        ordinary.touch()
        shutil.copymode(ordinary, staged)  # some releases of safetensors ignore the umask
        for name, text in texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        for name in (*texts, path.name):
            with Path(folder, name).open("rb+") as file:
                os.fsync(file.fileno())
        for name in (*texts, path.name):
            Path(folder, name).replace(path.with_name(name))
