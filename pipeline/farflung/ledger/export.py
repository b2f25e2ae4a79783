"""Writing a run's weights as files that other tools load: safetensors, a Hugging Face model, or a PEFT adapter."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from farflung.core.errors import FarflungError, UsageError
from farflung.core.layout import TensorSpec
from farflung.ledger.ledger import Ledger
from farflung.ledger.weights import read_weights

_ADAPTER = re.compile(r"\.default(?=\.|$)")
_PEFT_RENAMES = (
    (re.compile(r"^prompt_encoder\.default\.embedding\.weight$"), "prompt_embeddings"),
    (re.compile(r"\.modules_to_save\.default(?=\.)"), ""),
    (re.compile(r"(?<=\.lora_magnitude_vector)\.default\.weight$"), ""),
    (re.compile(r"\.default(?=(\.[^.]+)?$)"), ""),
)


def export(ledger: Ledger, path: Path, checkpoint: str | None = None) -> None:
    """Write the newest published weights, or a checkpoint's. A directory, or a path with no suffix, gets a folder."""
    genesis = ledger.require_genesis()
    specs = genesis.layout.tensors
    names = {name: spec.name for spec in specs for name in (spec.name, *spec.aliases)}
    texts: dict[str, str] = {}
    if os.path.isdir(path) or (not path.suffix and not os.path.exists(path)):
        adapter = "adapter_config.json" in genesis.files
        if adapter:
            names = _adapter_names(specs)
        # A config.json beside an adapter would pass the folder off as a whole model.
        texts = {name: text for name, text in genesis.files.items() if not adapter or name == "adapter_config.json"}
        path /= "adapter_model.safetensors" if adapter else "model.safetensors"
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"cannot write {path}: it is not a regular file; choose another path")
    weights = read_weights(ledger, checkpoint)
    # safetensors refuses tensors that share memory.
    tensors, used = {}, set()
    for name, source in names.items():
        tensors[name] = weights[source].clone() if source in used else weights[source]
        used.add(source)
    try:
        _write(path, tensors, texts)
    except (OSError, SafetensorError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FarflungError(f"cannot write {path}: {cause}; choose a writable path with enough room") from error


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


def _write(path: Path, tensors: dict[str, Tensor], texts: Mapping[str, str]) -> None:
    """Write the tensors at `path` and the texts beside it. Nothing is replaced until all of it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        staged, ordinary = Path(folder, path.name), Path(folder, ".mode")
        save_file(tensors, staged, metadata={"format": "pt"})
        ordinary.touch()
        shutil.copymode(ordinary, staged)  # some releases of safetensors ignore the umask
        for name, text in texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        for name in (*texts, path.name):
            with Path(folder, name).open("rb+") as file:
                os.fsync(file.fileno())
        for name in (*texts, path.name):
            Path(folder, name).replace(path.with_name(name))
