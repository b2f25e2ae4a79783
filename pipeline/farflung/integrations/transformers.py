"""`Trainer(..., callbacks=[FarflungCallback()])` makes a Hugging Face Trainer a learner."""

import math
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from farflung.integrations.callback import TrainerCallbackBase
from farflung.integrations.pacing import Paced, can_pace
from farflung.integrations.sharing import SharedData
from farflung.learner.run import Run
from farflung.schema.errors import UsageError
from farflung.schema.wire import digest


class FarflungCallback(TrainerCallbackBase, TrainerCallback):
    __doc__ = TrainerCallbackBase.__doc__
    _hook: Any = None
    _loss: float | None = None
    _scheduler: Any = None
    _epochs_done = 0
    _last_save = False
    """Whether the Trainer has yet to be asked for a checkpoint with the final weights."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if args.n_gpu > 1:
            raise UsageError(
                f"the Trainer sees {args.n_gpu} GPUs and would use nn.DataParallel, which cannot be a learner; "
                f"start the script with `torchrun --nproc-per-node {args.n_gpu}`, or set CUDA_VISIBLE_DEVICES to one"
            )
        model, scheduler = parts["model"], parts.get("lr_scheduler")
        schedulers = {"trainer's scheduler": scheduler} if hasattr(scheduler, "state_dict") else {}
        self._scheduler = getattr(scheduler, "scheduler", scheduler)  # without Accelerate's wrapper
        paced = Paced(self._scheduler) if can_pace(self._scheduler) else None
        run = self._join(model, [parts["optimizer"]], schedulers, resuming=state.global_step > 0)
        loader: Any = parts.get("train_dataloader")
        if self._shares(data := SharedData(loader, state.train_batch_size)):
            data.start(run, state.max_steps, _length(loader), args.gradient_accumulation_steps)
            args.ignore_data_skip = True  # the run knows what has been trained
            _replace_batches(loader, lambda: self._batches(data, args, control))
            self._epochs_done = math.floor(run.epoch)
            # A warm-up that is a share of the steps is that share of the run, also if a token budget ends it first.
            relative = 0 < args.warmup_steps < 1 or bool(getattr(args, "warmup_ratio", 0))
            done, steps = (lambda run: run.progress) if relative else self._data_done, state.max_steps
            self._paced = [(paced, lambda run: min(steps - 1, done(run) * steps))] if paced else []
            self._pace()
        elif args.data_seed is None:
            _shuffle_apart(loader, run)
        self._unhook()
        self._hook = model.register_forward_pre_hook(torch.compiler.disable(self._see), with_kwargs=True)

    def _batches(self, data: SharedData, args: TrainingArguments, control: TrainerControl) -> Iterator[Any]:
        """The Trainer's own epochs are never cut short: it has only so many, and may have to finish the run alone."""
        yield from data
        self._stop(args, control)

    def _stop(self, args: TrainingArguments, control: TrainerControl) -> None:
        control.should_training_stop = True
        self._last_save = args.save_strategy == "steps"  # with "epoch", the Trainer is about to save anyway

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._schedule and hasattr(self._scheduler, "_last_lr"):  # which the Trainer is about to read, and log
            self._scheduler._last_lr = [group["lr"] for group in parts["optimizer"].param_groups]

    def _see(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Callbacks are not shown the batches, but the model is."""
        if model.training and torch.is_grad_enabled():
            self._count({"input_ids": args[0], **kwargs} if args else kwargs)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self._loss = (parts.get("logs") or {}).get("loss", self._loss)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if self._step(self._loss, last=control.should_training_stop):
            self._stop(args, control)
            control.should_save, self._last_save = control.should_save or self._last_save, False
        if self.run and self._data and not self._data.streams:
            state.epoch = epoch = self.run.epoch
            if self._epochs_done + 1 <= epoch < (self._data.epochs or 0) and not control.should_training_stop:
                self._epochs_done = math.floor(epoch)
                DefaultFlowCallback().on_epoch_end(args, state, control)  # logs, evaluates and saves by "epoch"

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        # After an early stop the Trainer may load its best checkpoint, which must not be sent as new work.
        if control.should_training_stop:
            self._leave()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if self._data and not self._data.streams and not control.should_training_stop:  # not one of the run's epochs
            control.should_log &= args.logging_strategy != "epoch"
            control.should_evaluate &= args.eval_strategy != "epoch"
            control.should_save &= args.save_strategy != "epoch"
        control.should_save, self._last_save = control.should_save or self._last_save, False
        self.on_save(args, state, control)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self._unhook()
        self._leave()

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()


def _length(loader: Sized) -> int | None:
    with suppress(TypeError):
        return len(loader)
    return None


def _replace_batches(loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
    """A callback is shown the loader but not the Trainer, so it is that very object which has to change."""
    kind = type(loader)
    changed = type(kind.__name__, (kind,), {"__iter__": lambda _: batches()})
    vars(object)["__class__"].__set__(loader, changed)  # Accelerate's loaders hide `__class__` behind a property


def _shuffle_apart(loader: Any, run: Run) -> None:
    """Every Trainer shuffles with the same default seed, so all learners would read the same batches.

    The name is the seed, so that a Trainer's checkpoint skips the very batches that it has seen. After a restart
    without one, the Trainer starts its data anew, and the step count gives it another order.
    """
    for _ in range(4):
        if isinstance(getattr(loader, "initial_seed", None), int):
            loader.initial_seed = int(digest(f"{run.name}/{run.steps}".encode())[:7], 16)
            return
        loader = getattr(loader, "batch_sampler", None) or getattr(loader, "sampler", None)
