"""PyTorch's hooks for a plain loop. The loop's first step is a rehearsal, which shows what it trains, and on what."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any

from farflung.integrations.auto import SECOND_TRAINING, loops
from farflung.integrations.auto.loops import Pass
from farflung.schema.errors import UsageError

if TYPE_CHECKING:
    from farflung.integrations.auto.plain_loop import PlainLoop


class Watch:
    """One for the process. It makes one learner at most, of the first training that it sees."""

    def __init__(self) -> None:
        self.is_joining = self.is_claimed = False
        self._watching, self._undo = True, ExitStack()
        self._optimizers: list[weakref.ref[Any]] = []
        self._latest: Callable[[], Any] = lambda: None
        """The iterator that gave the last batch."""
        self._depth = 0
        """Of steps within steps. An optimizer that wraps others, or calls its base class, fires the hooks again."""
        self._loop: PlainLoop | None = None
        self._pid = 0

    @property
    def loop(self) -> "PlainLoop | None":
        return self._loop if self._pid == os.getpid() else None  # a forked worker has a copy

    def start(self) -> None:
        from torch.optim import optimizer
        from torch.utils.data import dataloader

        self._replace(optimizer.Optimizer, "__init__", self._make_optimizer)
        self._replace(dataloader.DataLoader, "__iter__", self._begin_pass)
        self._replace(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)

    def _replace(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def ours(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self._watching else original(*args, **kwargs)

        setattr(owner, name, ours)

    def claim(self) -> bool:
        """For a trainer, which has a better way in. False if the script has joined by itself."""
        if self.is_claimed or self.loop:
            raise UsageError(SECOND_TRAINING)
        if not self._watching or self._loop:
            return False
        self.step_aside()
        self.is_claimed = True
        return True

    def step_aside(self) -> None:
        self._watching = False
        self._undo.close()
        if self._loop:
            self._loop.abandon()
            self._loop = None

    # Optimizers.

    def _make_optimizer(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not self._optimizers:  # not at the import, since keeping the compiler out of the hooks has to load it
            import torch
            from torch.optim import optimizer as hooks

            before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
            self._undo.callback(hooks.register_optimizer_step_pre_hook(before).remove)
            self._undo.callback(hooks.register_optimizer_step_post_hook(after).remove)
        self._optimizers.append(weakref.ref(optimizer))

    def _before_step(self, optimizer: Any, *_: object) -> None:
        self._depth += 1
        if self._depth > 1 or not self._watching:
            return
        if self._loop is None and _may_train(sys._getframe()):
            self._join(optimizer, engine=None)
        elif self.loop:
            self.loop.before_step(optimizer)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth and self.loop:
            self.loop.after_step(optimizer)

    def _join(self, stepping: Any, engine: Any) -> None:
        from farflung.integrations.auto.plain_loop import PlainLoop

        iterator, optimizers = self._latest(), [one for ref in self._optimizers if (one := ref()) is not None]
        self.is_joining = True
        try:
            self._loop, self._pid = PlainLoop(stepping, optimizers, engine, iterator), os.getpid()
        finally:
            self.is_joining = False

    def engine_forward(self, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed's optimizer steps copies of the weights, so its engine stands in for it."""
        trains = engine.optimizer is not None and engine.training and sys.modules["torch"].is_grad_enabled()
        if self._watching and self._loop is None and trains and _may_train(sys._getframe()):
            self._join(engine, engine)
        return original(engine, *args, **kwargs)

    def engine_step(self, original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> None:
        self._before_step(engine)
        if self.loop and self.loop.has_left:
            self._depth -= 1
            engine.optimizer.zero_grad()
            return
        original(engine, *args, **kwargs)
        self._after_step(engine)

    # Data.

    def _begin_pass(self, original: Callable[..., Any], loader: Any) -> Any:
        iterator = original(loader)
        if type(loader).__module__.partition(".")[0] != "farflung":
            iterator._farflung_pass = Pass(loader)
        return iterator

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        found: Pass | None = vars(iterator).get("_farflung_pass")
        if found is None:
            return original(iterator)
        if found.site is None:
            found.site = loops.site_of(sys._getframe(2))
            if self.loop:
                self.loop.take_over(iterator, found)
        if found.source:
            return next(found.source)
        self._latest = lambda: None  # if this raises, the pass is over
        batch = original(iterator)
        self._latest, found.batches = weakref.ref(iterator), found.batches + 1
        return batch

    def save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self.loop:
            self.loop.saves.note(original, args, kwargs)
        return result


def _may_train(frame: FrameType) -> bool:
    """Not in a data worker, which may fit something of its own, and not in a script that will join by itself."""
    in_worker = sys.modules["torch.utils.data"].get_worker_info() is not None
    return not in_worker and threading.current_thread() is threading.main_thread() and not loops.names_join(frame)
