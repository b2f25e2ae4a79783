"""Putting `run.loader` in the place of a trainer's own DataLoader."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from farflung.learner.loader import PAUSE, Loader
from farflung.learner.run import Run
from farflung.schema.errors import UsageError

ENDLESS = 1 << 60
"""The length that a stream is taken to have."""

_SHUFFLING = ("RandomSampler", "SeedableRandomSampler", "LengthGroupedSampler")
_IN_ORDER = ("SequentialSampler", "DistributedSampler")
_WORKERS = ("num_workers", "timeout", "worker_init_fn", "prefetch_factor", "multiprocessing_context")
_FEWEST_SHARDS = 4
_CHUNK = 32


@dataclass(frozen=True)
class Length:
    """How long the trainer would train alone. Each is infinite if it is not known."""

    steps: float
    batches_an_epoch: float
    accumulation: int

    @property
    def steps_an_epoch(self) -> float:
        return math.ceil(self.batches_an_epoch / self.accumulation) if self.batches_an_epoch < math.inf else math.inf

    def in_units(self, an_epoch: float, a_batch: float) -> float:
        """The whole length in examples, or in whatever else there are so many of in an epoch and in a batch."""
        if self.steps == math.inf or self.batches_an_epoch == math.inf:
            return self.steps * self.accumulation * a_batch
        epoch = min(an_epoch, self.batches_an_epoch * a_batch)
        whole, rest = divmod(self.steps, self.steps_an_epoch)
        return whole * epoch + min(epoch, rest * self.accumulation * a_batch)


class _ByPosition(Dataset[Any]):
    """A stream without shards. Every learner reads all of it, again and again, and keeps its own examples."""

    def __init__(self, stream: Any, workers: dict[str, Any]) -> None:
        self._stream, self._workers = stream, workers
        self._examples, self._next, self.passes = self._cycle(), 0, 0

    def __len__(self) -> int:
        return ENDLESS

    def _cycle(self) -> Iterator[Any]:
        for epoch in count():
            self.passes = epoch
            if hasattr(self._stream, "set_epoch"):
                self._stream.set_epoch(epoch)
            chunks = DataLoader(self._stream, _CHUNK, collate_fn=list, **self._workers)
            examples = chain.from_iterable(chunks) if self._workers["num_workers"] else iter(self._stream)
            first = list(islice(examples, 1))
            if not first:
                raise UsageError("the training stream gives no examples; it must start again each time it is iterated")
            yield from chain(first, examples)

    def __getitem__(self, position: int) -> Any:
        if position < self._next:
            self._examples, self._next = self._cycle(), 0
        skipped, self._next = position - self._next, position + 1
        return next(islice(self._examples, skipped, None))


@dataclass
class _Groups:
    """So many of a sampler's batches at a time, which must go to one learner."""

    batch_sampler: Any
    size: int

    def __len__(self) -> int:
        return math.ceil(len(self.batch_sampler) / self.size)

    def __iter__(self) -> Iterator[list[list[int]]]:
        batches = [list(batch) for batch in self.batch_sampler]
        return (batches[start : start + self.size] for start in range(0, len(batches), self.size))


@dataclass
class _Batches(Dataset[Any]):
    """Its index is a batch's list of indices."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: Any) -> Any:
        fetch_all = getattr(self.dataset, "__getitems__", None)
        return self.collate(fetch_all(indices) if fetch_all else [self.dataset[index] for index in indices])


class SharedData:
    """The batches that this learner is to train, read from the trainer's DataLoader.

    Where there is no such loader to replace, the trainer keeps its data, and each of its steps draws a ticket.
    """

    def __init__(
        self,
        run: Run,
        loader: Any,
        length: Length,
        seed: int | None,
        batch_size: int | None = None,
        by_shards: bool = True,
    ) -> None:
        self._run, self._length, self._seed, self._by_shards = run, length, seed, by_shards
        self.how = "each learner shuffles in its own way"
        """For a person to read."""
        self._positions: _ByPosition | None = None
        loader = getattr(loader, "base_dataloader", loader)  # Accelerate's wrappers
        dataset, batches = getattr(loader, "dataset", None), getattr(loader, "batch_sampler", None)
        if type(dataset).__name__ == "IterableDatasetShard":
            dataset = vars(dataset)["dataset"]
        while hasattr(batches, "batch_sampler"):
            batches = vars(batches)["batch_sampler"]
        self._own = loader
        self._dataset: Any = dataset
        self._batch_sampler: Any = batches
        self._batch_size: int = batch_size or getattr(batches, "batch_size", 0)
        self.replaces = isinstance(loader, DataLoader) and batches is not None
        self._loader = self._open()
        self._batches = self._loader.micro_batches()
        self._waiting: deque[Any] = deque()

    def _open(self) -> Loader:
        sampler: Any = getattr(self._batch_sampler, "sampler", None)
        kind, plain_batches = type(sampler).__name__, type(self._batch_sampler).__name__ == "BatchSampler"
        if self.replaces and isinstance(self._dataset, IterableDataset):
            return self._share_stream()
        each_once = not getattr(sampler, "replacement", False) and getattr(sampler, "_num_samples", None) is None
        if self.replaces and plain_batches and each_once and kind in (*_SHUFFLING, *_IN_ORDER):
            return self._share_examples(shuffle=kind in _SHUFFLING or getattr(sampler, "shuffle", False))
        if kind == "DistributedSamplerWrapper":  # Lightning's, around the script's own
            self._batch_sampler.sampler = sampler = sampler.dataset._sampler
        # A sampler that takes a rank gives only that rank's batches.
        by_rank = any(getattr(one, "num_replicas", 1) > 1 for one in (sampler, self._batch_sampler))
        if self.replaces and hasattr(self._batch_sampler, "__len__") and not by_rank:
            return self._share_samplers_batches(getattr(sampler, "repeat_count", 1))
        self.replaces = False
        steps = self._length.steps_an_epoch
        steps = ENDLESS if steps == math.inf else int(steps)
        epochs = _known(self._length.steps * self._run.data_ranks / steps)  # each rank draws a ticket
        return self._run.loader(range(steps), epochs, shuffle=False)

    def _keywords(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self._own, name) for name in names}

    def _batching(self) -> dict[str, Any]:
        drop_last = getattr(self._batch_sampler, "drop_last", False)
        return {"batch_size": self._batch_size, "drop_last": drop_last} | self._keywords("collate_fn", "pin_memory")

    def _share_examples(self, shuffle: bool) -> Loader:
        self.how = f"its {len(self._dataset):,} examples are shared out among the learners"
        examples = self._length.in_units(len(self._dataset), self._batch_size * self._run.data_ranks)
        keywords = self._batching() | self._keywords(*_WORKERS, "persistent_workers")
        return self._run.loader(
            self._dataset, _known(examples / len(self._dataset)), shuffle, seed=self._seed, **keywords
        )

    def _share_samplers_batches(self, repeats: int) -> Loader:
        """A sampler that repeats its batches, as GRPO's does, needs all the repeats in one place."""
        self.how = "its sampler's batches are shared out among the learners"
        groups = _Groups(self._batch_sampler, repeats * self._run.data_ranks)
        epochs = _known(self._length.in_units(len(groups), 1 / repeats) / len(groups))
        keywords = self._keywords(*_WORKERS, "persistent_workers", "pin_memory")
        batches = _Batches(self._dataset, self._own.collate_fn)
        return self._run.loader(batches, epochs, seed=self._seed, batch_sampler=groups, collate_fn=list, **keywords)

    def _share_stream(self) -> Loader:
        """By shards if there are enough, so that no learner reads what it does not train. The first to join chooses."""
        shards = getattr(self._dataset, "num_shards", 0) if hasattr(self._dataset, "shard") and self._by_shards else 0
        ways = [self._share_shards, self._share_positions]
        if shards < max(_FEWEST_SHARDS, 2 * self._run.data_ranks):
            ways.reverse()
        try:
            return ways[0]()
        except UsageError:
            if not shards:
                raise
            return ways[1]()

    def _share_shards(self) -> Loader:
        self.how = "the stream's shards are shared out among the learners"
        steps = None if self._length.steps == math.inf else int(self._length.steps)
        return self._run.loader(self._dataset, None, False, steps=steps, **self._batching() | self._keywords(*_WORKERS))

    def _share_positions(self) -> Loader:
        an_epoch = len(self._dataset) if hasattr(self._dataset, "__len__") else math.inf
        examples = self._length.in_units(an_epoch, self._batch_size * self._run.data_ranks)
        self.how = "every learner reads the whole stream, and trains on its own share"
        self._positions = _ByPosition(self._dataset, self._keywords(*_WORKERS))
        return self._run.loader(self._positions, _known(examples / ENDLESS), False, seed=0, **self._batching())

    @property
    def stream_passes(self) -> int:
        """How often a stream that is shared by position has ended."""
        return self._positions.passes if self._positions else 0

    def steps_done(self) -> float:
        """By all learners together, in steps of this trainer."""
        if self._loader.progress is not None and self._length.steps < math.inf:
            return self._loader.progress * self._length.steps
        if self._length.steps_an_epoch < math.inf and not isinstance(self._dataset, IterableDataset):
            return self._run.epoch * self._length.steps_an_epoch / (1 if self.replaces else self._run.data_ranks)
        return self._loader.steps_done

    def await_step(self) -> bool:
        """Between two steps, wait for the next one's first batch. False once the run needs no more."""
        if not self.replaces:
            self._waiting.clear()
        while not self._waiting:
            batch = next(self._batches, self)
            if batch is self:
                return False
            if batch is not PAUSE:
                self._waiting.append(batch)
        return True

    def next_step(self, batches: int) -> list[Any]:
        """Up to so many batches, and fewer if there are no more just now."""
        taken = [self._waiting.popleft()] if self._waiting else []
        for batch in islice(self._batches, batches - len(taken)):
            if batch is PAUSE:
                break
            taken.append(batch)
        return taken


def _known(epochs: float) -> float | None:
    return epochs if epochs < math.inf else None


def shuffle_apart(loader: Any, seed: int) -> None:
    """For a loader that stays the trainer's. Scripts fix their seeds, so all learners would read the same batches."""
    part = getattr(loader, "base_dataloader", loader)
    while part is not None:
        if isinstance(getattr(part, "initial_seed", None), int):
            part.initial_seed = seed
        elif isinstance(part, torch.utils.data.DistributedSampler):
            part.seed = seed
        elif hasattr(part, "generator") and not isinstance(part, DataLoader):
            part.generator = torch.Generator().manual_seed(seed)
        part = getattr(part, "batch_sampler", None) or getattr(part, "sampler", None)
