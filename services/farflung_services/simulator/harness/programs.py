"""What a process of a world runs: a training script around the real learner, or the real synchronizer."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from farflung.learner.joining import Joiner
from farflung.learner.model.replica import Replica
from farflung.learner.participant import Participant
from farflung.learner.ranks.rank_group import RankGroup
from farflung.ledger.channel import Channel
from farflung.ledger.ledger import Ledger
from farflung.numerics.values import FragmentValues
from farflung.schema.records import Commit
from farflung.transport.runtime import Event, Worker
from farflung_services.simulator.harness.clock import Process
from farflung_services.synchronizer.service import Synchronizer

Program = Callable[[Process, Ledger, Channel], None]


def tiny_model(tensors: int = 1) -> nn.ParameterList:
    """For runs in which only the rounds matter. It can be cut into as many fragments as it has tensors."""
    return nn.ParameterList([torch.ones(64) for _ in range(tensors)])


class Learner:
    """A training script: it joins, steps until the run ends or `leave` is called, and leaves.

    A step takes `step_s` of virtual time, and ends by calling `train`, which changes the model. The fields may be
    changed while it runs, and count from the next step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        train: Callable[[], None] = lambda: None,
        step_s: float = 1.0,
        tokens: int = 1,
    ) -> None:
        self.model, self.optimizer, self.train, self.step_s, self.tokens = model, optimizer, train, step_s, tokens
        self.hung = False
        """While this is set, the script takes no steps, though its process lives and sends heartbeats."""
        self.after_step: Callable[[], None] = lambda: None
        self.leave_timeout_s = 60.0
        self.joined = self.left = False
        self.leaving = False
        self._interrupt: Event | None = None

    @property
    def steps(self) -> int:
        return self._driver.counters.steps if self.joined else 0

    @property
    def trained_tokens(self) -> int:
        return self._driver.counters.tokens if self.joined else 0

    @property
    def stop_reason(self) -> str | None:
        return self._driver.stop_reason if self.joined else None

    def published(self) -> list[tuple[Commit, FragmentValues]]:
        """The newest version of each fragment that it has downloaded."""
        return self._driver.published() if self.joined else []

    def leave(self) -> None:
        """Give up the step that is under way, and leave the run in good order."""
        self.leaving = True
        if self._interrupt:
            self._interrupt.set()

    def __call__(self, process: Process, ledger: Ledger, channel: Channel) -> None:
        joiner = Joiner(Participant(Replica(RankGroup(), self.model, self.optimizer)), None, restore=True)
        joiner.enter(ledger, channel, process.name, "")
        assert joiner.driver is not None
        self._driver = driver = joiner.driver
        self._interrupt, self.joined = process.event(), True
        try:
            while not self.leaving and not driver.stop_reason:
                self._interrupt.wait(self.step_s)
                if not self.leaving and not self.hung:
                    self.train()
                    driver.step(self.tokens)
                    self.after_step()
            driver.leave(self.leave_timeout_s)
        finally:
            if not process.dead:
                driver.close()
        self.left = True


class SynchronizerProgram:
    """`farflung sync`. It ends when the run is finished, unless it is to `linger`."""

    def __init__(self, linger: bool = False, follow: bool = False) -> None:
        self._linger, self._follow = linger, follow
        self.synchronizer: Synchronizer | None = None
        self.ended = False

    def __call__(self, process: Process, ledger: Ledger, channel: Channel) -> None:
        name = f"{process.name}-{process.nonce()[:6]}"
        self.synchronizer = Synchronizer(
            ledger, channel, name=name, follow=self._follow, scheduler=_VirtualScheduler(process)
        )
        self.synchronizer.run(self._linger)
        self.ended = True


class _VirtualScheduler:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._workers: list[Worker] = []

    def every(self, seconds: float, job: Callable[[], None]) -> None:
        started = False

        def turn() -> float:
            nonlocal started
            if started:
                job()
            started = True
            return seconds

        self._workers.append(self._process.spawn("scheduled", turn))

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()
