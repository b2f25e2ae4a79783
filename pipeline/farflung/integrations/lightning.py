"""`Trainer(callbacks=[FarflungCallback()])` makes a Lightning Trainer a learner."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from farflung.integrations.attendance import Attendance


class FarflungCallback(Attendance, Callback):
    __doc__ = Attendance.__doc__
    _global_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = {f"trainer's scheduler {n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)}
        self._global_step = trainer.global_step
        self._join(pl_module, trainer.optimizers, schedulers, resuming=trainer.global_step > 0)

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
            trainer.should_stop = True
            trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None  # or it would train on alone

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.run:
            self.run.__exit__(type(exception), exception, None)
