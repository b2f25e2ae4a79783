"""`Trainer(..., callbacks=[FarflungCallback()])` makes a Hugging Face Trainer a learner."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from farflung.integrations.callback import TrainerCallbackBase, pass_logs_on, refuse
from farflung.integrations.schedulers import Paced, can_pace
from farflung.integrations.shared_data import Length, SharedData, shuffle_apart
from farflung.integrations.tokens import has_tensors
from farflung.learner.run import Run
from farflung.schema.errors import UsageError
from farflung.schema.wire import digest

_SECOND_MODEL = (
    "it updates a second model from this learner's own, so learners would train against different ones; "
    "turn sync_ref_model off, or take the callback out"
)
_REFUSED = {"SyncRefModelCallback": _SECOND_MODEL, "PEFTAdapterEMACallback": _SECOND_MODEL}


class FarflungCallback(TrainerCallbackBase, TrainerCallback):
    __doc__ = TrainerCallbackBase.__doc__

    _trainer: Any
    _loss: float | None = None
    _scheduler: Any = None
    _shown_step = _shown_epoch = 0
    _counting_in_model = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if args.n_gpu > 1:
            raise UsageError(
                f"the Trainer sees {args.n_gpu} GPUs and would use nn.DataParallel, which cannot be a learner; "
                f"start the script with `torchrun --nproc-per-node {args.n_gpu}`, or set CUDA_VISIBLE_DEVICES to one"
            )
        self._trainer = trainer = _calling_trainer()
        handler, model, loader = trainer.callback_handler, parts["model"], parts["train_dataloader"]
        refuse(handler.callbacks, _REFUSED)
        refuse((one for one in handler.callbacks if getattr(one, "update_ref_model", False)), {"object": _SECOND_MODEL})
        self._scheduler = getattr(parts.get("lr_scheduler"), "scheduler", parts.get("lr_scheduler"))  # unwrapped
        paced = Paced(self._scheduler) if can_pace(self._scheduler) else None
        tokenizer = parts.get("processing_class")
        run = self._join(model, [parts["optimizer"]], [self._scheduler], state.global_step, tokenizer=tokenizer)
        self._length = Length(state.max_steps, _length(loader), args.gradient_accumulation_steps)
        self._paced = [(paced, partial(self._schedulers_step, run, args))] if paced else []
        self._share(run, loader, args, state)
        self._hook_into_trainer(model)
        self._say_findings()
        if self._goes_on():
            self._shown_epoch = int(self._epoch())
            self._show(state, min(int(self._steps_done()), state.max_steps - 1))
        else:
            control.should_training_stop = True

    def _share(self, run: Run, loader: Any, args: TrainingArguments, state: TrainerState) -> None:
        # Such a trainer repeats each prompt within the stream itself, where its groups cannot be told apart.
        in_groups = hasattr(self._trainer, "num_generations") and isinstance(
            self._trainer.train_dataset, IterableDataset
        )
        if self._share_data:
            seed = args.seed if args.data_seed is None else args.data_seed
            self._data = SharedData(run, None if in_groups else loader, self._length, seed, state.train_batch_size)
        if self._data and self._data.replaces:
            self._replace(args, "ignore_data_skip", True)  # the run knows what has been trained
            self._replace_batches(loader, partial(_Batches, self._data))
        elif self._data or args.data_seed is None:
            # The name is the seed, so that a Trainer's checkpoint skips the very batches that it has seen. After a
            # restart without one, the Trainer starts its data anew, and the step count gives it another order.
            shuffle_apart(loader, int(digest(f"{run.name}/{run.steps}".encode())[:7], 16))

    def _schedulers_step(self, run: Run, args: TrainingArguments) -> float:
        """A warm-up that is a share of the steps is that share of the run, also if a token budget ends it first."""
        steps = self._steps_done()
        if run.total_tokens and (0 < args.warmup_steps < 1 or getattr(args, "warmup_ratio", 0)):
            steps = max(steps, round(run.progress * self._length.steps, 6))
        return min(steps, self._length.steps - 1)

    def _epoch(self) -> float:
        steps_an_epoch = self._length.steps_an_epoch
        return self._steps_done() / (self._length.steps if steps_an_epoch == math.inf else steps_an_epoch)

    # What is changed in the Trainer, until it ends.

    def _replace(self, owner: object, name: str, value: object) -> None:
        attributes = vars(owner)
        if name in attributes:
            self._undo.callback(attributes.__setitem__, name, attributes[name])
        else:
            self._undo.callback(attributes.pop, name)
        attributes[name] = value

    def _replace_batches(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        """The Trainer holds the loader in a local variable, so it is that very object which has to change."""
        kind = type(loader)
        set_class = partial(vars(object)["__class__"].__set__, loader)  # Accelerate hides `__class__` behind a property
        set_class(type(kind.__name__, (kind,), {"__iter__": lambda _: batches()}))
        self._undo.callback(set_class, kind)

    def _hook_into_trainer(self, model: nn.Module) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        # First, so that the other callbacks see the run's step, and the weights that follow from it.
        handler.callbacks = [self, *(callback for callback in handler.callbacks if callback is not self)]
        self._replace(trainer, "training_step", partial(self._training_step, trainer.training_step))
        self._replace(handler, "on_epoch_end", partial(self._end_of_own_epoch, handler.on_epoch_end))
        self._replace(handler, "on_epoch_begin", partial(self._begin_first_epoch, [handler.on_epoch_begin]))
        if hasattr(trainer, "_run_epoch"):
            self._replace(trainer, "_run_epoch", partial(self._run_epochs, trainer._run_epoch))
        whole = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        backbone = getattr(whole, "base_model", whole)
        hook = backbone.register_forward_pre_hook(torch.compiler.disable(self._count_in_model), with_kwargs=True)
        self._undo.callback(hook.remove)

    def _training_step(
        self, training_step: Callable[..., Any], model: nn.Module, inputs: Any, *more: Any, **named: Any
    ) -> Any:
        """A batch of prompts has no tokens yet. They are then counted as the model trains on them."""
        self._counting_in_model = not has_tensors(inputs)
        if not self._counting_in_model:
            self._count(inputs)
        return training_step(model, inputs, *more, **named)

    def _count_in_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._counting_in_model and model.training and torch.is_grad_enabled():
            self._count({"input_ids": args[0], **kwargs} if args else kwargs)

    def _run_epochs(self, run_epoch: Callable[..., Any], *args: Any, **keywords: Any) -> None:
        """The Trainer has only so many epochs, and a learner that makes up for lost work may need more."""
        while not self._trainer.control.should_training_stop:
            self._trainer.control.should_epoch_stop = False
            run_epoch(*args, **keywords)
            keywords |= {"epoch": keywords["epoch"] + 1} if "epoch" in keywords else {}

    def _begin_first_epoch(self, once: list[Callable[..., Any]], args: Any, state: Any, control: TrainerControl) -> Any:
        """The Trainer's own epochs are not the run's, so the callbacks hear only of the first and the last."""
        control.should_epoch_stop = False
        return once.pop()(args, state, control) if once else control

    def _end_of_own_epoch(
        self, on_epoch_end: Callable[..., Any], args: Any, state: Any, control: TrainerControl
    ) -> Any:
        return on_epoch_end(args, state, control) if control.should_training_stop else control

    def _show(self, state: TrainerState, step: int) -> None:
        """The Trainer divides its summed loss by the steps since these marks, so they move along."""
        trainer, jump = self._trainer, step - state.global_step
        for name in ("_globalstep_last_logged", "_initial_global_step"):
            if hasattr(trainer, name):
                setattr(trainer, name, getattr(trainer, name) + jump)
        state.global_step, state.epoch, self._shown_step = step, self._epoch(), step

    # Events.

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._schedule and hasattr(self._scheduler, "_last_lr"):  # which the Trainer is about to read, and log
            self._scheduler._last_lr = [group["lr"] for group in parts["optimizer"].param_groups]

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        self._loss = (parts.get("logs") or {}).get("loss", self._loss)
        pass_logs_on(self.run, parts.get("logs") or {})

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if not self._present:
            control.should_training_stop = True
            return
        self._step(self._loss)
        goes_on = self._goes_on()
        periods = [(int(every), 0) for every in (state.logging_steps, state.eval_steps, state.save_steps) if every]
        self._show(state, self._next_shown(self._shown_step, periods))
        if not goes_on:
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"  # with "epoch", the Trainer is about to save anyway
        elif self._shown_epoch + 1 <= self._epoch() < self._length.steps / self._length.steps_an_epoch:
            self._shown_epoch = int(self._epoch())
            for event in ("on_epoch_end", "on_epoch_begin"):
                self._trainer.callback_handler.call_event(event, args, state, control)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        # After an early stop the Trainer may load its best checkpoint, which must not be sent as new work.
        if control.should_training_stop:
            self._leave()

    on_epoch_end = on_save

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        ran_out = self._present and self._data is not None and not control.should_training_stop
        self._undo.close()
        self._leave()
        if ran_out and self.run and not self.run.finished:
            raise UsageError("the Trainer has run out of epochs before the run's end; start it again to train the rest")


class _Batches:
    """Where the batches run out in mid-step, it stops for once, so that the Trainer steps on those that it has."""

    def __init__(self, data: SharedData) -> None:
        self._data = data

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for batch in self._data.next_step(1):
            return batch
        raise StopIteration


def _calling_trainer() -> Any:
    """A callback is not shown the Trainer, which is among its callers."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise UsageError("this FarflungCallback is for transformers.Trainer and its subclasses")
    return frame.f_locals["self"]


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except TypeError:
        return math.inf
