"""What is done to each library as a command imports it. Until training begins, it only takes notes.

Launchers, data workers and compilers never train, so nothing of the learner is imported here.
"""

import functools
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from farflung.integrations.auto import JOINED, JOINING, OUTPUT_SUFFIX, REPORT
from farflung.integrations.auto.watch import Watch
from farflung.transport.redaction import SECRET_LOOKING, scrub

_report = os.environ.get(REPORT, os.devnull)
watch = Watch()


def imported(module: ModuleType) -> None:
    _HOOKS[module.__name__](module)


def _around(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original, and then its arguments."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _tell(word: str) -> None:
    with suppress(OSError), open(_report, "a", encoding="ascii") as file:  # on another node, there is none
        file.write(f"{word}\n")


def _speak() -> None:
    """Whatever the script does with its own logging, the first rank says what Farflung does."""
    logger, handler = logging.getLogger("farflung"), logging.StreamHandler(sys.stderr)
    if not logger.handlers:
        handler.setFormatter(logging.Formatter("farflung: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        logger.propagate = False
    for name in [name for name in logging.root.manager.loggerDict if name.partition(".")[0] == "farflung"]:
        logging.getLogger(name).filters.clear()  # Axolotl gives every logger one
        logging.getLogger(name).disabled = False


def _join(join: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Everyone's way in, the script's own included."""
    if watch.is_joining or watch.is_claimed:
        _speak()
    if not watch.is_joining:
        watch.step_aside()
    _tell(JOINING)
    run = join(*args, **kwargs)
    _tell(f"{JOINED} {run.name}@{run._incarnation}")
    os.environ.pop(REPORT, None)  # what it starts from now on is a helper
    return run


def _apart(folder: Any) -> Any:
    suffix = os.environ.get(OUTPUT_SUFFIX, "")
    return folder if not suffix or str(folder).endswith(suffix) else str(folder).rstrip("/") + suffix


def _transformers(module: Any) -> None:
    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from farflung.integrations.transformers import FarflungCallback

        if not any(isinstance(one, FarflungCallback) for one in trainer.callback_handler.callbacks) and watch.claim():
            trainer.add_callback(FarflungCallback())
            trainer.args.output_dir = _apart(trainer.args.output_dir)
        return original(trainer, *args, **kwargs)

    _around(module.Trainer, "train", train)


def _lightning(module: Any) -> None:
    def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from farflung.integrations.lightning import FarflungCallback

        if not any(isinstance(one, FarflungCallback) for one in trainer.callbacks) and watch.claim():
            trainer.callbacks.append(FarflungCallback())
            for callback in trainer.checkpoint_callbacks:
                if getattr(callback, "dirpath", None):  # or it goes in a new folder of the logger's
                    callback.dirpath = _apart(callback.dirpath)
        return original(trainer, *args, **kwargs)

    _around(module.Trainer, "fit", fit)


def _torchtitan(module: Any) -> None:
    def build(original: Callable[..., Any], trainer: Any, config: Any) -> None:
        config.dump_folder = _apart(config.dump_folder)
        original(trainer, config)

    def train(original: Callable[..., Any], trainer: Any) -> Any:
        from farflung.integrations.torchtitan import TitanLearner

        return TitanLearner(trainer).train(original) if watch.claim() else original(trainer)

    _around(module.Trainer, "__init__", build)
    _around(module.Trainer, "train", train)


def _axolotl(module: Any) -> None:
    def train(original: Callable[..., Any], cfg: Any, *args: Any, **kwargs: Any) -> Any:
        cfg.output_dir = _apart(cfg.output_dir)
        return original(cfg, *args, **kwargs)

    _around(module, "train", train)


def _torch(module: Any) -> None:
    watch.start()
    _around(module, "save", watch.save)


def _deepspeed(module: Any) -> None:
    _around(module.DeepSpeedEngine, "forward", watch.engine_forward)
    _around(module.DeepSpeedEngine, "_take_model_step", watch.engine_step)


def _deepspeed_launcher(module: Any) -> None:
    """It gives other nodes only the variables that it is told of, on a command line that it also logs."""

    def build(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        for name, value in os.environ.items():
            if name.startswith("FARFLUNG_") and not SECRET_LOOKING.search(name) and scrub(value) == value:
                runner.add_export(name, value)

    _around(module.MultiNodeRunner, "__init__", build)


_HOOKS: dict[str, Callable[[Any], None]] = {
    "torch": _torch,
    "farflung.learner.join": lambda module: _around(module, "join", _join),
    "transformers.trainer": _transformers,
    "lightning.pytorch.trainer.trainer": _lightning,
    "pytorch_lightning.trainer.trainer": _lightning,
    "axolotl.train": _axolotl,
    "torchtitan.trainer": _torchtitan,
    "deepspeed.runtime.engine": _deepspeed,
    "deepspeed.launcher.multinode_runner": _deepspeed_launcher,
    "safetensors.torch": lambda module: _around(module, "save_file", watch.save),
}
