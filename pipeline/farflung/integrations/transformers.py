"""`Trainer(..., callbacks=[FarflungCallback()])` makes a Hugging Face Trainer a learner."""

from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from farflung.core.wire import digest
from farflung.integrations.attendance import Attendance
from farflung.learner.run import Run


class FarflungCallback(Attendance, TrainerCallback):
    __doc__ = Attendance.__doc__
    _hook: Any = None
    _loss: float | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        model, scheduler = parts["model"], parts.get("lr_scheduler")
        schedulers = {"trainer's scheduler": scheduler} if hasattr(scheduler, "state_dict") else {}
        run = self._join(model, [parts["optimizer"]], schedulers, resuming=state.global_step > 0)
        if args.data_seed is None:
            _shuffle_apart(parts.get("train_dataloader"), run)
        self._unhook()
        self._hook = model.register_forward_pre_hook(torch.compiler.disable(self._see), with_kwargs=True)

    def _see(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Callbacks are not shown the batches, but the model is."""
        if model.training and torch.is_grad_enabled():
            self._count({"input_ids": args[0], **kwargs} if args else kwargs)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self._loss = (parts.get("logs") or {}).get("loss", self._loss)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if self._step(self._loss, last=control.should_training_stop):
            control.should_training_stop = True
            control.should_save |= args.save_strategy in ("steps", "epoch")

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        # After an early stop the Trainer may load its best checkpoint, which must not be sent as new work.
        if control.should_training_stop:
            self._leave()

    on_epoch_end = on_save

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self._unhook()
        self._leave()

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()


def _shuffle_apart(loader: Any, run: Run) -> None:
    """Every Trainer shuffles with the same default seed, so all learners would read the same batches.

    The name is the seed, so that a Trainer's checkpoint skips the very batches that it has seen. After a restart
    without one, the Trainer starts its data anew, and the step count gives it another order.
    """
    for _ in range(4):
        if hasattr(loader, "initial_seed"):
            loader.initial_seed = int(digest(f"{run.name}/{run.steps}".encode())[:7], 16)
            return
        loader = getattr(loader, "batch_sampler", None) or getattr(loader, "sampler", None)
