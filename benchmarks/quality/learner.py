"""A learner on virtual time: the product's pacing, mover, lanes and codecs, with no threads and no network."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

from benchmarks.quality.trial import Trainer
from farflung.core.messages import Abandoned, Call, Notice, Progress
from farflung.core.records import Commit
from farflung.core.wire import pack
from farflung.learner.accounts import Accounts
from farflung.learner.body import Body
from farflung.learner.crew import Crew
from farflung.learner.lane import Lane
from farflung.learner.mover import Mover
from farflung.learner.pacing import Decoupled, Lockstep
from farflung.numerics import changes
from farflung.transport.runtime import Runtime

if TYPE_CHECKING:
    from benchmarks.quality.world import World


class Inline(Runtime):
    """Does background work at once, and names things in order."""

    def __init__(self) -> None:
        self._tokens = 0

    def token(self) -> str:
        self._tokens += 1
        return f"{self._tokens:016x}"

    def spawn(self, name: str, turn: Callable[[], float], threads: int = 1) -> SimpleNamespace:
        return SimpleNamespace(wake=turn)


class Learner:
    """One process's life. It stands in for the `Exchange` of its own mover."""

    def __init__(self, world: "World", number: int, incarnation: int, peer: "Learner | None") -> None:
        self.world, self.name, self.incarnation = world, f"learner-{number}", incarnation
        self.runtime, self.ledger, self.accounts = world.runtime, world, Accounts(world.now, "active")
        self.attention = True
        self.speed, self.gone, self.waiting = 1.0, False, False
        self._batches, self._serial = world.batches[number], 0
        self._uploaded: dict[int, Notice] = {}
        self._uploading: dict[int, Notice] = {}
        self.trainer = trainer = Trainer(world.trial)
        if peer:
            trainer.optimizer.load_state_dict(copy.deepcopy(peer.trainer.optimizer.state_dict()))
        body = Body(Crew(trainer.model), trainer.model, trainer.optimizer, None)
        body.follow(pack(world.layout))
        self.lanes = []
        for index, (head, state) in enumerate(zip(world.heads, world.states, strict=True)):
            self.lanes.append(Lane(world.layout.fragments[index], state.shape, head, body.dtypes(index)))
            self.lanes[index].values = copy.deepcopy(state.values)
        self.mover = Mover(body, self)
        self.mover.adopt(self.lanes, overwrite=True)
        self.pacing = (Lockstep if self.control.settings.mode == "lockstep" else Decoupled)(self, self.mover)
        self.pacing.enter()

    @property
    def control(self):
        return self.world.control

    def notify(self) -> None:
        self.attention = True

    def failed(self, error: Exception) -> None:
        raise error

    def beat(self) -> None:
        """A new notice goes out once its upload would have ended."""
        for lane in self.lanes:
            if lane.notice and lane.notice is not self._uploading.get(lane.index):
                self._uploading[lane.index] = lane.notice
                self.world.after(self.world.upload_s, self._post, lane.notice)

    def _post(self, notice: Notice) -> None:
        lost = self.world.random.random() < self.world.trial.lost
        self._uploaded[notice.fragment] = notice.model_copy(update={"token": None}) if lost else notice
        self.report()

    def report(self) -> None:
        if self.gone or not (self.speed or self.accounts.state == "leaving"):
            return
        accounts, self._serial = self.accounts, self._serial + 1
        sending = any(
            notice.serial != getattr(self._uploaded.get(f), "serial", 0) for f, notice in self._uploading.items()
        )
        progress = Progress.model_construct(
            learner=self.name,
            incarnation=self.incarnation,
            serial=self._serial,
            state="active" if sending else accounts.state,
            steps=accounts.steps,
            tokens=accounts.tokens,
            step_s=accounts.pace_s(self.world.now),
            notices=tuple(self._uploaded.values()),
            slots=accounts.slots,
        )
        self.world.hear(progress)

    def hear(self, message: Call | Abandoned) -> None:
        self.lanes[message.fragment].hear(message)

    def download(self, commit: Commit, update: bytes) -> None:
        lane = self.lanes[commit.fragment]
        if not self.gone and commit.version > lane.commit.version:
            changes.apply(update, lane.shape, lane.values)
            assert lane.values.hash() == commit.hash
            lane.settle(commit)
            lane.commit = commit
            self.world.bytes += len(update)

    def train(self) -> None:
        self.trainer.step([self._batches], self.world.trained)
        self.accounts.step(self.trainer.recipe.tokens_per_step, self.world.now)

    def attend(self) -> None:
        if not self.mover.aligned() and self.mover.realign():
            self.pacing.enter()
        self.waiting = not self.pacing.advance()

    def leave(self) -> None:
        self.accounts.state, self.waiting = "leaving", False
        for lane in self.lanes:
            if not lane.behind and self.mover.steps(lane) > (lane.latest.steps if lane.latest else 0):
                self.mover.send(lane, self.pacing.last_call(lane))
