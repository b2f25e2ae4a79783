"""A plain loop's DataLoader, whose passes are given the run's batches."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from farflung.integrations.auto.loops import Pass, Shape
from farflung.integrations.shared_data import Length, SharedData, shuffle_apart
from farflung.learner.run import Run


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except TypeError:
        return math.inf


def can_follow(loader: Any, ranks: int) -> bool:
    """Ranks split a stream among themselves, in ways that cannot be seen."""
    return not isinstance(loader.dataset, IterableDataset) or (ranks == 1 and loader.batch_sampler is not None)


class PlainData:
    """If the loader is what ends the script's loop, its epochs are the run's. Otherwise a pass keeps its length."""

    def __init__(self, run: Run, first: Pass, shape: Shape, leave: Callable[[], None]) -> None:
        self._run, self._first, self._shape, self._leave = run, first, shape, leave
        self._is_stream = isinstance(first.loader.dataset, IterableDataset)
        self.an_epoch = math.inf if self._is_stream else _length(first.loader)
        self.is_whole_run = shape.epochs is not None and self.an_epoch < math.inf
        self.total = (shape.epochs or 0) * self.an_epoch if self.is_whole_run else math.inf
        length = Length(self.total, self.an_epoch, 1)
        self.shared = SharedData(run, first.loader, length, None, by_shards=False)
        self.batches, self.passes = first.batches, 0
        self.on_batch: Callable[[Any], None] = lambda batch: None
        self._own: Iterator[Any] = iter(())
        if not self.shared.replaces:
            shuffle_apart(first.loader, run.data_seed + run.steps)

    def trains_on(self, found: Pass) -> bool:
        """The same data set may be evaluated too, even by the same loop."""
        same_place = found.site == self._first.site or not self._shape.over_loader
        return found.loader.dataset is self._first.loader.dataset and same_place and torch.is_grad_enabled()

    def take_over(self, iterator: Any, found: Pass) -> None:
        if not found.loader.persistent_workers:
            getattr(iterator, "_shutdown_workers", lambda: None)()
        self.passes += 1
        found.source = self._pass(found.batches)

    def _own_batch(self) -> Any:
        for batch in self._own:
            return batch
        self._own = self._first.loader._get_iterator()
        return next(self._own)

    def _epoch_is_over(self, given: int, stream_passes: int) -> bool:
        if self._is_stream:
            return self.shared.stream_passes > stream_passes
        if not self.is_whole_run:
            return given >= self.an_epoch
        done = 1 + (self._shape.counter.done if self._shape.counter else 0)
        return done * self.an_epoch < self.total and self.shared.steps_done() >= done * self.an_epoch

    def _pass(self, given: int) -> Iterator[Any]:
        """It has a batch at least, since scripts divide by their count."""
        stream_passes = self.shared.stream_passes
        while not self._run.finished and self.shared.await_step():
            if given and self._epoch_is_over(given, stream_passes):
                return
            stream_passes = stream_passes if given else self.shared.stream_passes
            batch = self.shared.next_step(1)[0] if self.shared.replaces else self._own_batch()
            given, self.batches = given + 1, self.batches + 1
            self.on_batch(batch)
            yield batch
        self._leave()
        while given < (1 if self._shape.over_loader else self.an_epoch):  # the weights no longer move
            given += 1
            yield self._own_batch()
