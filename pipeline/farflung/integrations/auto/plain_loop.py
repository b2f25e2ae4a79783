"""A training loop of the script's own, as a learner. It joins within the loop's first optimizer step."""

import atexit
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

import farflung
from farflung.integrations.auto import SECOND_TRAINING, TOKENS, discovery, loops
from farflung.integrations.auto.last_save import LastSaves
from farflung.integrations.auto.loops import Pass
from farflung.integrations.auto.plain_data import PlainData, can_follow
from farflung.integrations.auto.plain_schedule import PlainSchedule
from farflung.integrations.findings import say_findings
from farflung.integrations.tokens import count_tokens, has_tensors
from farflung.learner.patches import patched
from farflung.learner.schedule import link
from farflung.schema.errors import FarflungError, UsageError

log = logging.getLogger(__name__)


class _TokenCounter:
    """A hook on the model. A copy of the model gets one that nobody reads."""

    def __init__(self, while_training: bool = True) -> None:
        self._while_training = while_training
        self.counts: list[int | Tensor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _TokenCounter, ()

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or self.counts is None or not torch.is_grad_enabled():
            return
        inputs = args[0] if len(args) == 1 and not kwargs else dict(enumerate(args)) | kwargs
        if has_tensors(inputs) and (module.training or not self._while_training):
            self.counts.append(count_tokens(inputs))


class PlainLoop:
    """`stepping` is the optimizer that is about to step, or DeepSpeed's `engine`. `iterator` gave the last batch."""

    def __init__(self, stepping: Any, made: Sequence[Any], engine: Any, iterator: Any) -> None:
        frame = sys._getframe()
        self._model = engine or discovery.find_model(stepping)
        self._stepped_by_script, keeping = ([engine], []) if engine else discovery.find_optimizers(self._model, made)
        first: Pass | None = iterator and iterator._farflung_pass
        self._shape = loops.read_shape(frame, first.site if first else None)
        self._schedule = PlainSchedule([engine.optimizer] if engine else keeping)
        self._has_handler = callable(signal.getsignal(signal.SIGTERM))
        self._known, self._stepped = WeakSet(made), set[int]()
        self._rehearsing, self.has_left, self._is_engine = not engine, False, bool(engine)
        self._batch_counts: list[int | Tensor] = []
        self._losses: list[Tensor] = []
        self.saves, self._undo, self._pid = LastSaves(self._model), ExitStack(), os.getpid()

        has_own_checkpoint = engine.global_steps > 0 if engine else any(any(one.state.values()) for one in keeping)
        with self._schedule.kept():
            self._run = run = farflung.join(self._model, keeping or None, restore=not has_own_checkpoint)
        for parameter in self._model.parameters() if self._rehearsing else ():
            if parameter.grad is not None:  # it is of other weights, and of a batch that every learner has had
                parameter.grad.detach().zero_()
        discovery.reseed(frame, (run.data_seed, run.steps))
        self._data: PlainData | None = None
        if first and can_follow(first.loader, run.data_ranks):
            self._data = PlainData(run, first, self._shape, self.leave)
            self._data.on_batch = self._count_batch
            self._data.take_over(iterator, first)
        self._hook_in()
        self._say(keeping or [engine.optimizer])

    def _hook_in(self) -> None:
        self._was_training = self._model.training
        self._counter = _TokenCounter(self._was_training)
        self._counter.counts = []
        self._undo.callback(self._model.register_forward_pre_hook(self._counter, with_kwargs=True).remove)
        self._undo.enter_context(patched(Tensor, "backward", self._noting_loss))
        self._undo.enter_context(patched(dist, "destroy_process_group", self._leaving_first))
        atexit.register(self._at_exit)
        self._undo.callback(atexit.unregister, self._at_exit)

    def _say(self, optimizers: Sequence[Any]) -> None:
        data, counter = self._data, self._shape.counter
        tokens = "counted in what the model is given, or else in the batches"
        if os.environ.get(TOKENS):
            tokens = f"{os.environ[TOKENS]} in each step of a rank, as given"
        sharing = data.shared.how if data else "each learner draws its own, from generators that have been seeded anew"
        if data and data.is_whole_run:
            schedule = (
                f"the script's {self._shape.epochs} epochs are the whole run's, and its scheduler follows the run"
            )
        else:
            steps = f"{counter.total:,} steps" if counter and not self._shape.over_loader else "steps"
            schedule = f"the script counts its own {steps}, so each learner takes them all, on its own schedule"
        say_findings(self._model, optimizers, tokens, sharing, schedule)

    # Batches and losses.

    def take_over(self, iterator: Any, found: Pass) -> None:
        """A pass over some DataLoader has begun."""
        if self._data and self._data.trains_on(found) and (self._model.training or self._data_sets_its_own_mode):
            self._data.take_over(iterator, found)

    @property
    def _data_sets_its_own_mode(self) -> bool:
        """Many scripts call `train()` only once they have the batch. A `for` loop's place tells its passes apart."""
        return self._shape.over_loader or not self._was_training

    def _count_batch(self, batch: Any) -> None:
        if has_tensors(batch):
            self._batch_counts.append(count_tokens(batch))

    def _noting_loss(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        def noting(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and tensor.numel() == 1 and type(tensor) is Tensor:
                self._losses.append(tensor.detach().reshape(()))
            return backward(tensor, *args, **kwargs)

        return noting

    def _tokens(self) -> int | Tensor:
        counts, self._counter.counts, self._batch_counts = self._counter.counts or self._batch_counts, [], []
        if os.environ.get(TOKENS):
            return int(os.environ[TOKENS])
        if not counts:
            raise UsageError(
                "the tokens of a step cannot be counted, since no tensor was seen to enter the model or to leave a "
                "DataLoader; give `farflung run` --tokens-per-step, those of one rank"
            )
        return sum(counts)

    # Steps.

    def _meet(self, newcomer: Any) -> None:
        """An optimizer that was made after the join. One for another model may be a probe's, in an evaluation."""
        if discovery.held_by(newcomer) & set(map(id, self._model.parameters())):
            raise UsageError(f"a new {type(newcomer).__name__} steps the model: {SECOND_TRAINING}")
        log.warning("a new %s trains another model, which is not part of the run", type(newcomer).__name__)
        self._known.add(newcomer)

    def before_step(self, optimizer: Any) -> None:
        if optimizer not in self._stepped_by_script:
            if optimizer not in self._known and isinstance(optimizer, torch.optim.Optimizer):
                self._meet(optimizer)
            return
        if id(optimizer) in self._stepped:  # the others sit some steps out, and this one's gradients are waiting
            self._stepped_by_script = [one for one in self._stepped_by_script if id(one) in self._stepped]
            self._stepped.clear()
        if not self._stepped and not self._rehearsing:
            self._follow_schedule()

    def _follow_schedule(self) -> None:
        data = self._data
        if data and data.is_whole_run and not self._schedule.follow(data):
            data.is_whole_run = False
            log.warning(
                "the script sets the learning rate by its own count of steps, which cannot be made the run's. So each "
                "learner's epochs keep their length, and the run ends when all together have made as many passes as "
                "one would. With a torch.optim.lr_scheduler, the schedule would end there too"
            )

    def after_step(self, optimizer: Any) -> None:
        if optimizer not in self._stepped_by_script or self.has_left:
            return
        self._stepped.add(id(optimizer))
        if len(self._stepped) < len(self._stepped_by_script):
            return
        self._stepped.clear()
        self.saves.forget()
        losses, self._losses, run = self._losses, [], self._run
        if self._rehearsing:
            self._rehearsing = False
        else:
            is_scaled = self._is_engine or link(optimizer).stepped is not None
            run.step(self._tokens(), None if is_scaled or not losses else torch.stack(losses).sum())
        counter = None if self._shape.over_loader else self._shape.counter
        if run.finished or (counter and counter.done + 1 >= counter.total):
            self.leave()

    # Leaving.

    def leave(self) -> None:
        """From here on the model keeps the run's weights, whatever the script still does."""
        if self.has_left:
            return
        self.has_left = True
        self._undo.close()
        self._run.leave()
        self.saves.repeat()
        if self._run.stop_reason == "preempted" and not self._has_handler:
            raise SystemExit(128 + signal.SIGTERM)
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers() if buffer.numel() < 1 << 20]
        said = False

        @torch.no_grad()
        def coast(*_: object, **__: object) -> None:
            nonlocal said
            if not said:
                log.warning("the run has ended for this learner; the script's remaining steps change no weight")
            said = True
            for buffer, final in buffers:
                buffer.copy_(final)
            self._follow_schedule()

        vars(coast)["_wrapped_by_lr_sched"] = True  # or a scheduler would warn
        for optimizer in () if self._is_engine else self._stepped_by_script:
            optimizer.step = coast

    def _leaving_first(self, destroy: Callable[..., None]) -> Callable[..., None]:
        def leaving(group: Any = None) -> None:
            if group in (None, dist.GroupMember.WORLD):
                self.abandon(error) if (error := sys.exception()) else self.leave()
            destroy(group)

        return leaving

    def _at_exit(self) -> None:
        if self._pid != os.getpid() or hasattr(sys, "last_value"):  # the run's own handler deals with a failure
            return
        self._has_handler = True  # it is ending anyway
        try:
            self.leave()
        except FarflungError as error:  # an exception here would leave the exit status at 0
            log.error("%s", error)
            sys.stdout.flush()
            os._exit(1)

    def abandon(self, error: BaseException | None = None) -> None:
        self.has_left = True
        self._undo.close()
        self._run.__exit__(type(error), error, None) if error else self._run.abandon()
