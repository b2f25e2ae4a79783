"""torchtitan's `Trainer` as a learner, under `farflung run`. Its releases 0.3 and 0.4 keep things in other places."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from farflung.integrations.callback import Period, landing, pass_logs_on
from farflung.integrations.findings import say_findings
from farflung.integrations.schedulers import Paced
from farflung.learner.join import join
from farflung.learner.run import Run

MARK_EVERY, MARKS = 16, 128
"""The stream's state is noted every so many steps. Work that another learner has lost is seldom older than these."""
CURVES = {"validation_metrics/loss": "eval_loss", "grad_norm": "grad_norm", "mfu(%)": "mfu"}
"""Our names for what torchtitan logs, beside its rates. The rest describes one device."""


class _Stream:
    """This rank's batches by step. Each learner reads them all, so the run trains on just what one command would."""

    def __init__(self, loader: Any, batches_a_step: int) -> None:
        self._loader, self._batches_a_step = loader, batches_a_step
        self._start = 0, copy.deepcopy(loader.state_dict())
        self._marks: deque[tuple[int, Any]] = deque(maxlen=MARKS)
        self._batches: Iterator[Any] | None = None
        self.step = 0
        """The one whose batches come next."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = iter(self._loader)
        return next(self._batches)

    def seek(self, step: int) -> None:
        """The caller then takes that step's batches."""
        if step < self.step:
            while self._marks and self._marks[-1][0] > step:
                self._marks.pop()
            self.step, state = self._marks[-1] if self._marks else self._start
            self._loader.load_state_dict(copy.deepcopy(state))
            self._batches = None
        for _ in range((step - self.step) * self._batches_a_step):
            next(self, None)
        if not self._marks or step >= self._marks[-1][0] + MARK_EVERY:
            self._marks.append((step, copy.deepcopy(self._loader.state_dict())))
        self.step = step + 1


class TitanLearner:
    run: Run

    def __init__(self, trainer: Any) -> None:
        self._trainer, config = trainer, trainer.config
        self._engine = engine = getattr(trainer, "engine", trainer)
        is_recent = engine is not trainer
        self._count = "num_completed_steps" if is_recent else "step"
        self._optim = engine.optim if is_recent else trainer
        self._layout = engine.parallelism_context if is_recent else trainer.parallel_dims
        self._steps: int = config.training.steps
        in_pipeline = trainer.num_pp_microbatches if is_recent else trainer.num_pipeline_parallel_microbatches
        batches = trainer.gradient_accumulation_steps * in_pipeline
        training = config.training
        a_batch = (
            training.num_tokens_per_microbatch_per_dp_rank
            if is_recent
            else training.local_batch_size * training.seq_len // in_pipeline
        )
        self._tokens_a_rank = batches * a_batch // self._layout.cp
        """In a step, as torchtitan counts them in `ntokens_seen`."""
        self._tokens = batches * a_batch * self._layout.dp_replicate * self._layout.dp_shard
        self._stream = _Stream(trainer.dataloader, batches)
        self._batches = (trainer.microbatch_generator if is_recent else trainer.batch_generator)(self._stream)
        saving = config.checkpointer if is_recent else config.checkpoint
        every = [getattr(saving, "interval", 0), getattr(config.validator, "freq", 0)]
        # Whether to log is asked before a step, and the rest after it.
        self._periods: list[Period] = [(config.metrics.log_freq, config.metrics.log_freq - 1)]
        self._periods = [one for one in (*self._periods, *((steps, 0) for steps in every)) if one[0] > 1]
        self._next: int | None = None
        self._shown = 0

    def train(self, train: Callable[[Any], None]) -> None:
        trainer, train_step = self._trainer, self._trainer.train_step
        trainer.should_continue_training = self._goes_on
        trainer.train_step = lambda own_batches: self._step(train_step)
        logger = trainer.metrics_processor.logger
        logger.log = partial(self._log, logger.log)
        try:
            train(trainer)
        except BaseException as error:
            if hasattr(self, "run"):
                self.run.__exit__(type(error), error, None)
            raise
        self.run.leave()

    def _join(self) -> None:
        """After the trainer has loaded its own checkpoint, if it has one."""
        engine, optimizers = self._engine, list(self._optim.optimizers)
        self._paced = [Paced(scheduler) for scheduler in self._optim.lr_schedulers]
        self._stream.step = engine.ntokens_seen // self._tokens_a_rank
        self.run = join(engine.model_parts, optimizers, restore=not getattr(engine, self._count))
        steps = range(self._steps)
        self._loader = self.run.loader(steps, 1, batch_sampler=[[step] for step in steps], collate_fn=min)
        self._tickets = iter(self._loader)
        data = "every learner reads the whole stream, and trains on its own share of the steps"
        schedule = f"its {self._steps:,} steps are the whole run's, and its schedule follows the run"
        say_findings(engine.model_parts, optimizers, f"{self._tokens:,} a step", data, schedule)
        self._draw()
        self._show(min(self._done(), self._steps - (self._next is not None)))

    def _log(self, log: Callable[[dict[str, Any], int], None], metrics: dict[str, Any], step: int) -> None:
        log(metrics, step)
        if getattr(self._engine, "pp_has_last_stage", True):  # the other stages have no loss
            rate = next((value for name, value in metrics.items() if name.partition("/")[0] == "lr"), None)
            pass_logs_on(self.run, {"learning_rate": rate} | {ours: metrics.get(name) for name, ours in CURVES.items()})

    def _done(self) -> int:
        return math.floor(round((self._loader.progress or 0.0) * self._steps, 6))

    def _draw(self) -> None:
        self._next = next(self._tickets, None)
        if self._next is None:
            self.run.leave()  # at once, so that the trainer's last checkpoint holds the run's weights
        for paced in self._paced:
            paced.move_to(min(self._done(), self._steps - 1))

    def _show(self, step: int) -> None:
        self._shown = step
        setattr(self._engine, self._count, step)
        metrics = self._trainer.metrics_processor
        if getattr(metrics, "step_last_log", None):  # it divides by the steps since, and the run's count may stand
            metrics.step_last_log = min(metrics.step_last_log, step)

    def _goes_on(self) -> bool:
        first = not hasattr(self, "run")
        if first:
            self._join()
        # The trainer takes a save for its last only at its own last step.
        if self._next is None and self.run.stop_reason != "preempted" and (first or self._shown < self._steps):
            if self._engine is self._trainer:
                self._trainer.checkpointer.save(self._shown, last_step=True)
            else:
                self._engine.save_checkpoint(last_step=True)
        return self._next is not None

    def _step(self, train_step: Callable[[Iterator[Any]], None]) -> None:
        assert self._next is not None
        engine, run = self._engine, self.run
        self._stream.seek(self._next)
        engine.ntokens_seen = self._next * self._tokens_a_rank  # by which its checkpoint says where the stream stands
        train_step(self._batches)
        loss = getattr(engine, "loss", None) if getattr(engine, "pp_has_last_stage", True) else None
        run.step(self._tokens // run.data_ranks, None if loss is None else loss.detach() * run.data_ranks)
        self._draw()
        if self._next is not None:
            self._show(min(self._steps - 1, landing(self._shown, self._done(), self._periods)))
        else:
            self._show(self._steps if run.stop_reason == "data" else min(self._done(), self._steps - 1))
