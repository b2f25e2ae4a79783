"""`Trainer(callbacks=[FarflungCallback()])` makes a Lightning Trainer a learner."""

import glob
import math
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from farflung.integrations.callback import Period, TrainerCallbackBase, pass_logs_on, refuse
from farflung.integrations.schedulers import Paced, can_pace
from farflung.integrations.shared_data import ENDLESS, Length, SharedData, shuffle_apart
from farflung.learner.model.sharding.flat import is_a
from farflung.learner.run import Run
from farflung.schema.errors import UsageError

# Lightning is published under two names, with two sets of classes. So others than these are told by their names.
if TYPE_CHECKING or find_spec("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    from pytorch_lightning import Callback, LightningModule, Trainer

_REFUSED = {
    "StochasticWeightAveraging": "it swaps in a scheduler that counts this learner's epochs; use WeightAveraging",
    "ModelPruning": "it changes the model's tensors, and each learner would prune others; prune before or after",
}


class _Batches:
    """Stands in for a DataLoader. With a length, Lightning reads nothing ahead, which would count as trained."""

    def __init__(self, batches: Callable[[], Iterator[Any]], length: float) -> None:
        self._batches, self._length = batches, int(min(length, ENDLESS))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


def _length(trainer: Any) -> Length:
    one_epoch = Length(math.inf, trainer.num_training_batches, trainer.accumulate_grad_batches)
    steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        steps = min(steps, trainer.max_epochs * one_epoch.steps_an_epoch)
    return Length(steps, one_epoch.batches_an_epoch, one_epoch.accumulation)


def _periods(trainer: Any) -> list[Period]:
    periods = [(trainer.log_every_n_steps, 0)] if trainer.loggers else []
    for callback in trainer.callbacks:
        periods.append((getattr(callback, "_every_n_train_steps", 0), 0))
        periods.append((getattr(callback, "update_every_n_steps", 0), 1))  # weight averaging counts from 0
    return periods


def _unfrozen_later(trainer: Trainer, module: LightningModule) -> list[str]:
    """A fine-tuning callback does not say what it will unfreeze, so all that it may is exchanged."""
    callbacks = vars(trainer)["callbacks"]
    scopes = tuple("backbone." * is_a(c, "BackboneFinetuning") for c in callbacks if is_a(c, "BaseFinetuning"))
    return [
        glob.escape(name) for name, p in module.named_parameters() if name.startswith(scopes) and not p.requires_grad
    ]


class FarflungCallback(TrainerCallbackBase, Callback):
    __doc__ = TrainerCallbackBase.__doc__
    _shown_step = _next_epoch = _global_step = _own_batches = _own_steps = 0
    _validates_every: float = math.inf
    _withheld: tuple[list[Any], Any] | None = None
    """Lightning's list of SIGTERM handlers, and the one that has been taken out of it."""

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        refuse(trainer.callbacks, _REFUSED)
        self._length, configs = _length(trainer), trainer.lr_scheduler_configs
        if self._share_data and not pl_module.automatic_optimization and trainer.max_steps >= 0:
            raise UsageError(
                "under manual optimization, max_steps does not say how many batches the run has; "
                "give the trainer max_epochs, or pass FarflungCallback(share_data=False)"
            )
        handlers = getattr(signal.getsignal(signal.SIGTERM), "signal_handlers", [])
        paced = [(Paced(config.scheduler), config) for config in configs if can_pace(config.scheduler)]
        schedulers, unfrozen = [config.scheduler for config in configs], _unfrozen_later(trainer, pl_module)
        # Under FSDP1, only the wrapper knows where the module's parameters are.
        model = trainer.model if is_a(trainer.model, "FullyShardedDataParallel") else pl_module
        run = self._join(model, trainer.optimizers, schedulers, trainer.global_step, unfrozen)
        # First, so that the other callbacks see the run's step, and the weights that follow from it.
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]
        self._by_hand = [] if pl_module.automatic_optimization else [one for one, _ in paced]
        if pl_module.automatic_optimization:
            self._paced = [(one, partial(self._schedulers_step, config)) for one, config in paced]
        self._step_batches: deque[Any] = deque()
        self._ends_epoch, self._validates_every = False, trainer.val_check_batch or math.inf
        self._undo.callback(setattr, trainer, "val_check_batch", trainer.val_check_batch)
        self._passed_on: dict[str, float] = {}
        self._share(trainer, run)
        self._say_findings()
        self._next_epoch = trainer.current_epoch
        if self._goes_on():
            self._show_step(trainer, int(min(self._steps_done(), self._length.steps - 1)))
            self._choose_epoch(trainer, 0)
        else:
            self._stop(trainer)
        # With several ranks, Lightning's handler starts a collective wherever the signal finds each rank, which can
        # hang them all. So Lightning hears of the signal only once the ranks have left the run together.
        notifier = getattr(trainer._signal_connector, "_sigterm_notifier_fn", None)
        if trainer.world_size > 1 and notifier in handlers:
            handlers.remove(notifier)
            self._withheld = handlers, notifier

    def _share(self, trainer: Any, run: Run) -> None:
        loaders = trainer.fit_loop._combined_loader
        if not self._share_data:
            return
        if self._length.steps == math.inf and (trainer.max_epochs or 0) > 0 and not run.total_tokens:
            raise UsageError(
                "the length of the training stream is not known, so the run cannot count its epochs; "
                "give the trainer max_steps, or the run total_tokens, or pass FarflungCallback(share_data=False)"
            )
        fixed = len(loaders.flattened) == 1 and not (
            trainer.reload_dataloaders_every_n_epochs or trainer.overfit_batches
        )
        seed = int(os.environ["PL_GLOBAL_SEED"]) if "PL_GLOBAL_SEED" in os.environ else None
        self._data = SharedData(run, loaders.flattened[0] if fixed else None, self._length, seed)
        if self._data.replaces:
            self._undo.callback(setattr, loaders, "flattened", loaders.flattened)
            loaders.flattened = [_Batches(partial(self._batches, trainer, self._data), self._length.batches_an_epoch)]
        self._shuffle_apart(trainer)
        iter(trainer.fit_loop._data_fetcher)

    def _shuffle_apart(self, trainer: Any) -> None:
        if self.run and self._data and not self._data.replaces:
            for loader in trainer.fit_loop._combined_loader.flattened:
                shuffle_apart(loader, self.run.data_seed + self.run.steps)

    def _batches(self, trainer: Any, data: SharedData) -> Iterator[Any]:
        """One optimizer step's at a time. Lightning steps on too few only at the end of an epoch."""
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        while self._present:
            accumulation = trainer.accumulate_grad_batches
            wanted = int(
                min(accumulation - progress.ready % accumulation, self._length.batches_an_epoch - progress.ready)
            )
            self._step_batches = deque(data.next_step(max(1, wanted)))
            self._ends_epoch = len(self._step_batches) < wanted
            if not self._step_batches:  # under manual optimization, in mid-step
                return
            while self._step_batches:
                yield self._step_batches.popleft()

    def _schedulers_step(self, config: Any) -> float:
        steps = min(self._steps_done(), self._length.steps - 1)
        return steps / int(config.frequency) / (self._length.steps_an_epoch if config.interval == "epoch" else 1)

    def _show_step(self, trainer: Any, step: int) -> None:
        """Under manual optimization a step of ours is a batch, and Lightning counts those of every optimizer."""
        loop, self._shown_step = trainer.fit_loop.epoch_loop, step
        if trainer.lightning_module.automatic_optimization:
            loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        elif self._data and self._own_batches:
            loop.manual_optimization.optim_step_progress.total.completed = step * self._own_steps // self._own_batches
        self._global_step = trainer.global_step

    def _choose_epoch(self, trainer: Any, at_least: int) -> None:
        """The one that Lightning is to begin next."""
        runs = int(self._steps_done() / self._length.steps_an_epoch)
        epoch = runs if runs < at_least - 2 else max(runs, at_least)  # it goes back only after a rollback
        last = trainer.max_epochs - 1 if (trainer.max_epochs or 0) > 0 else epoch
        trainer.fit_loop.epoch_progress.current.processed = min(epoch, last)

    def on_train_epoch_start(self, trainer: Any, pl_module: LightningModule) -> None:
        """What was to happen at the start of an epoch that this learner has missed happens now."""
        progress = trainer.fit_loop.epoch_progress.current
        epoch = progress.processed
        for missed in range(self._next_epoch, epoch):
            progress.completed = progress.processed = missed
            for callback in trainer.callbacks:
                if callback is not self and not is_a(callback, "ProgressBar"):
                    callback.on_train_epoch_start(trainer, pl_module)
            pl_module.on_train_epoch_start()
        progress.completed = progress.processed = progress.started = epoch
        progress.ready = self._next_epoch = epoch + 1
        self._shuffle_apart(trainer)
        self._pace()

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Lightning's epoch ends with the step that ends the run's."""
        loop = trainer.fit_loop.epoch_loop
        self._schedulers_counts = [getattr(one.scheduler, "_last_lr", None) for one in self._by_hand]
        run_epoch_ends = self._steps_done() + 1 >= (trainer.current_epoch + 1) * self._length.steps_an_epoch
        steps_now = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if (run_epoch_ends and steps_now) or (self._ends_epoch and not self._step_batches):
            loop.batch_progress.is_last_batch = trainer.fit_loop._data_fetcher.done = True

    def on_train_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if self._present:
            self._choose_epoch(trainer, self._next_epoch)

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
        if not self._present:
            return
        self._count(batch)
        self._own_batches += 1
        self._own_steps += trainer.global_step - self._global_step
        trainer.val_check_batch = ENDLESS
        if trainer.global_step == self._global_step:  # gradients are still accumulating
            return
        self._pace_those_stepped_by_hand(trainer)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        self._step(None if loss is None else loss * trainer.accumulate_grad_batches)
        if self._own_steps % max(1, trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
            self._pass_logs_on(trainer)
        before = self._shown_step
        if not self._goes_on():
            self._stop(trainer)
        self._show_step(trainer, self._next_shown(before, _periods(trainer)))
        trainer.fit_loop.epoch_loop._batches_that_stepped = self._shown_step - 1  # the loggers' step
        if self._validation_is_due(trainer, before):
            trainer.val_check_batch = 1

    def _pace_those_stepped_by_hand(self, trainer: Trainer) -> None:
        """One that the module steps within an epoch counts batches. The others count epochs, which are the run's."""
        for paced, rates in list(zip(self._by_hand, self._schedulers_counts, strict=True)):
            if getattr(paced.scheduler, "_last_lr", None) is not rates and not trainer.is_last_batch:
                self._by_hand.remove(paced)
                self._paced.append((paced, lambda: min(self._steps_done(), self._length.steps - 1)))

    def _validation_is_due(self, trainer: Any, step_before: int) -> bool:
        if self._validates_every >= self._length.batches_an_epoch and trainer.check_val_every_n_epoch is not None:
            return bool(trainer.is_last_batch)
        steps = self._validates_every / self._length.accumulation
        return self._shown_step // steps > step_before // steps

    def _pass_logs_on(self, trainer: Trainer) -> None:
        """Lightning keeps each metric's last value, so one that has not changed is taken for an old one."""
        values = {name: float(value) for name, value in trainer.callback_metrics.items()}
        fresh = {name: value for name, value in values.items() if self._passed_on.get(name) != value}
        self._passed_on = values
        rates = [group.get("lr") for optimizer in trainer.optimizers for group in optimizer.param_groups]
        pass_logs_on(self.run, {"learning_rate": next(iter(rates), None)} | fresh)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._pass_logs_on(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass_logs_on(trainer)
        self._leave()
        self._hand_back_sigterm(trainer)
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._undo.close()
        if self.run:
            self.run.__exit__(type(exception), exception, None)
