"""Runs first in every Python of a command under `farflung run`, and does nothing until one imports PyTorch.

That may be any Python on the machine, old or without Farflung, so this file needs nothing but the standard library.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

WATCHED = (
    "torch",
    "farflung.learner.join",
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
    "axolotl.train",
    "torchtitan.trainer",
    "deepspeed.runtime.engine",
    "deepspeed.launcher.multinode_runner",
    "safetensors.torch",
)


def _imported(module: Any) -> None:
    if not os.environ.get("FARFLUNG_REPORT"):  # a helper of a process that has joined
        return
    try:
        from farflung.integrations.auto import hooks
    except ImportError as error:
        if module.__name__ == "torch":
            sys.stderr.write(f"farflung: {sys.executable} cannot be a learner; install Farflung there ({error})\n")
        return
    hooks.imported(module)


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in WATCHED:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            load = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                load(module)
                _imported(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec(__name__, [one for one in sys.path if os.path.abspath(one) != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Watcher())
_run_the_one_that_this_hides()
