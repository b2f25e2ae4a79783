"""`Trainer(callbacks=[FarflungCallback()])` makes a Lightning Trainer a learner."""

import glob
import math
import signal
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BackboneFinetuning, BaseFinetuning

from farflung.integrations.callback import TrainerCallbackBase
from farflung.integrations.pacing import Paced, can_pace
from farflung.integrations.sharing import SharedData
from farflung.learner.run import Run


class _Batches:
    """Stands in for a DataLoader. With a length, Lightning reads nothing ahead, which would count as trained."""

    def __init__(self, batches: Callable[[], Iterator[Any]], length: float) -> None:
        self._batches, self._length = batches, int(min(length, 1 << 60))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


def _if_known(count: float) -> int | None:
    return int(count) if count < math.inf else None


def _unfrozen_later(trainer: Trainer, module: LightningModule) -> list[str]:
    """A fine-tuning callback does not say what it will unfreeze, so all that it may is exchanged."""
    callbacks = vars(trainer)["callbacks"]
    scopes = tuple("backbone." * isinstance(c, BackboneFinetuning) for c in callbacks if isinstance(c, BaseFinetuning))
    return [
        glob.escape(name) for name, p in module.named_parameters() if name.startswith(scopes) and not p.requires_grad
    ]


class FarflungCallback(TrainerCallbackBase, Callback):
    __doc__ = TrainerCallbackBase.__doc__
    _global_step = 0
    _withheld: tuple[list[Any], Any] | None = None
    """Lightning's list of SIGTERM handlers, and the one that has been taken out of it."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = {f"trainer's scheduler {n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)}
        self._global_step = trainer.global_step
        handlers = getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", [])
        paced = [(Paced(c.scheduler), c) for c in trainer.lr_scheduler_configs if can_pace(c.scheduler)]
        run = self._join(
            pl_module, trainer.optimizers, schedulers, trainer.global_step > 0, _unfrozen_later(trainer, pl_module)
        )
        self._share(trainer, run, paced if pl_module.automatic_optimization else [])
        # With several ranks, Lightning's handler starts a collective wherever the signal finds each rank, which can
        # hang them all. So Lightning hears of the signal only once the ranks have left the run together.
        notifier = getattr(trainer._signal_connector, "_sigterm_notifier_fn", None)
        if trainer.world_size > 1 and notifier in handlers:
            handlers.remove(notifier)
            self._withheld = handlers, notifier

    def _share(self, trainer: Trainer, run: Run, schedulers: list[tuple[Paced, Any]]) -> None:
        loaders, fetcher = trainer.fit_loop._combined_loader, trainer.fit_loop._data_fetcher
        assert loaders is not None
        assert fetcher is not None
        data = SharedData(loaders.flattened[0] if len(loaders.flattened) == 1 else None)
        if vars(trainer)["reload_dataloaders_every_n_epochs"] or vars(trainer)["overfit_batches"]:
            data.obstacle = "the trainer reloads it, or overfits a part of it"
        elif not trainer.lightning_module.automatic_optimization and trainer.max_steps >= 0:
            data.obstacle = "max_steps does not say how many batches there are under manual optimization"
        elif trainer.num_training_batches == math.inf and trainer.max_steps < 0:
            data.obstacle = "it is a stream of unknown length, and the trainer has no max_steps"
        if not self._shares(data):
            return
        batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
        steps_an_epoch = math.ceil(batches / accumulation) if batches < math.inf else math.inf
        steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        if trainer.max_epochs is not None and trainer.max_epochs > 0:
            steps = min(steps, trainer.max_epochs * steps_an_epoch)
        data.start(run, _if_known(steps), _if_known(batches), accumulation)
        loaders.flattened = [_Batches(lambda: self._epoch(trainer, data), batches)]
        iter(fetcher)

        def place(config: Any) -> Callable[[Run], float]:
            every = config.frequency * (steps_an_epoch if config.interval == "epoch" else 1)
            if steps == math.inf:
                return lambda run: run.epoch * steps_an_epoch / every
            return lambda run: min(steps - 1, self._data_done(run) * steps) / every

        self._paced = [(paced, place(config)) for paced, config in schedulers]
        self._pace()

    def _epoch(self, trainer: Trainer, data: SharedData) -> Iterator[Any]:
        """One optimizer step's batches at a time. Lightning steps on too few only if it knows them for the last."""
        fetcher: Any = trainer.fit_loop._data_fetcher
        while True:
            wanted = min(trainer.accumulate_grad_batches, fetcher.length - fetcher.fetched)
            if not (batches := list(islice(data, max(1, wanted)))):
                self._leave()
                self._stop(trainer)
                return
            if len(batches) < wanted:
                fetcher.length = fetcher.fetched + len(batches)
            yield from batches

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pace()

    def _stop(self, trainer: Trainer) -> None:
        self._hand_back_sigterm(trainer)
        trainer.should_stop = True
        trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None  # or it would train on alone

    def _hand_back_sigterm(self, trainer: Trainer) -> None:
        if self._withheld:
            (handlers, notifier), self._withheld = self._withheld, None
            handlers.insert(0, notifier)
            if self.run and self.run.stop_reason == "preempted":
                trainer._signal_connector.received_sigterm = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._count(batch)
        if trainer.global_step == self._global_step:  # gradients are still accumulating
            return
        self._global_step = trainer.global_step
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        last = trainer.global_step >= trainer.max_steps >= 0 or (last_epoch and trainer.is_last_batch)
        if self._step(None if loss is None else loss * trainer.accumulate_grad_batches, last):
            self._stop(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave()
        self._hand_back_sigterm(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.run:
            self.run.__exit__(type(exception), exception, None)
