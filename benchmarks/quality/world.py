"""A whole run in one process, on virtual time: the product's round logic and outer step, and a queue of events.

A step takes a second at full speed.
"""

import heapq
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.quality.learner import Inline, Learner
from benchmarks.quality.scenarios import Turn, turns
from benchmarks.quality.trial import Result, Trainer, Trial, measure
from farflung.core import events as e
from farflung.core.control import Control, amend
from farflung.core.coordinator import Coordinator
from farflung.core.layout import plan_layout
from farflung.core.messages import Progress
from farflung.core.records import Commit, Stored
from farflung.core.settings import parse_settings
from farflung.core.wire import pack
from farflung.learner.body import Body
from farflung.learner.crew import Crew
from farflung.numerics import merge
from farflung.numerics.outer import OuterState

BUS_S = 0.01
RUN = "0" * 16


class World:
    def __init__(self, trial: Trial) -> None:
        torch.set_num_threads(1)
        self.trial, self.runtime, self.random = trial, Inline(), random.Random(trial.seed)
        self.now, self.trained, self.bytes = 0.0, 0, 0
        self.upload_s = self._download_s = max(0.0, trial.flight - 0.5) / 2
        self.batches = [trial.batches(number) for number in range(trial.learners)]
        self._queue: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._inbox: list[e.Event] = []
        self._payloads: dict[str, bytes] = {}
        self._norms: dict[str, torch.Tensor] = {}
        self._learners: dict[int, Learner] = {}
        self._stepping: set[Learner] = set()
        self._curve: list[float] = []
        self._merged: list[list[int]] = []
        self._ended_at = 0.0

        self._judge = judge = Trainer(trial)
        total = trial.steps * judge.recipe.tokens_per_step
        self.control = Control(settings=parse_settings({"total_tokens": total} | trial.settings), started=True)
        self._body = body = Body(Crew(judge.model), judge.model, judge.optimizer, None)
        self.layout = plan_layout(body.model.specs, self.control.settings.fragments)
        body.follow(pack(self.layout))
        self.states = [OuterState.at_rest(shape, shape.empty()) for shape in body.shapes]
        self.heads = []
        for index, state in enumerate(self.states):
            state.values.parameters.zero_()
            body.capture(index, out=state.values)
            self.heads.append(Commit(run=RUN, token=RUN, time=0, fragment=index, version=0, hash=state.values.hash()))
        self._coordinator = Coordinator(self.control, self.now)
        self._inbox += [e.Owned(head, len(self.heads)) for head in self.heads]

    def run(self) -> Result:
        for turn in turns(self.trial):
            self.after(turn.at_s, self._turn, turn)
        self.after(1.0, self._pulse)
        while not self.control.finished(len(self.heads)):
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
            assert self.now < 100 + 10 * self.trial.steps, self._coordinator.views(self.now)
        return measure(self.trial, self._published(), self._curve) | {
            "bytes": self.bytes,
            "time": round(self._ended_at),
            "merged": round(sum(map(sum, self._merged)) / len(self.heads) / self.trained, 3),
            "per_round": round(sum(map(len, self._merged)) / len(self._merged), 2),
        }

    def after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action, arguments))

    def put(self, key: str, payload: bytes) -> Stored:
        self._payloads[key] = payload
        self.bytes += len(payload)
        return Stored(key=key, hash="", size=len(payload))

    def hear(self, progress: Progress) -> None:
        self._tell(e.Heard(progress))

    def _published(self) -> torch.nn.Module:
        for index, state in enumerate(self.states):
            self._body.adopt(index, 0.0, values=state.values)
        return self._judge.model

    def _turn(self, turn: Turn) -> None:
        if self._ended_at:
            return
        learner = self._learners.get(turn.learner)
        if turn.kind == "join":
            peer = next((other for other in self._learners.values() if not other.gone), None)
            learner = self._learners[turn.learner] = Learner(self, turn.learner, next(self._order), peer)
        learner.speed = turn.speed
        if turn.kind == "leave":
            learner.leave()
            self.after(self.upload_s + 1, setattr, learner, "gone", True)
        learner.gone |= turn.kind == "crash"
        learner.report()
        self._go_on(learner)

    def _go_on(self, learner: Learner) -> None:
        able = learner.speed and not learner.gone and not learner.waiting and learner.accounts.state == "active"
        if able and learner not in self._stepping:
            self._stepping.add(learner)
            self.after(1 / learner.speed, self._step, learner)

    def _step(self, learner: Learner) -> None:
        self._stepping.discard(learner)
        if not learner.speed or learner.gone or learner.accounts.state != "active":
            return
        learner.train()
        self.trained += 1
        if self.trial.is_point(self.trained - 1, self.trained):
            self._curve.append(self._judge.recipe.evaluate(self._published())["loss"])
        if self.trained == self.trial.steps:
            self._ended_at = self.now
            for other in self._learners.values():
                if not other.gone:
                    other.leave()
        else:
            learner.attend()
        learner.report()
        self._go_on(learner)

    def _pulse(self) -> None:
        """Heartbeats of those that are not stepping."""
        for learner in self._learners.values():
            if learner not in self._stepping:
                learner.report()
        self.after(1.0, self._pulse)

    def _tell(self, event: e.Event) -> None:
        if not self._inbox or self.now == 0:
            self.after(BUS_S, self._decide)
        self._inbox.append(event)

    def _decide(self) -> None:
        events, self._inbox = self._inbox, []
        for action in self._coordinator.advance(events, self.now):
            match action:
                case e.Announce(message):
                    for learner in self._learners.values():
                        learner.hear(message)
                    self._wake()
                case e.Fetch(fragment, _, _, stored):
                    state = self.states[fragment]
                    norms = merge.measure(self._payloads[stored.key], state.shape, state.values.buffers)
                    if norms is None:
                        self._tell(e.Checked(fragment, stored.key, fault="not finite"))
                    else:
                        self._norms[stored.key] = norms
                        self._tell(e.Checked(fragment, stored.key, float(norms.norm())))
                case e.Amend(change):
                    self.control = amend(self.control, change)
                    self._tell(e.Controlled(self.control))
                case e.Merge():
                    self._merge(action)

    def _merge(self, action: e.Merge) -> None:
        state, keys = self.states[action.fragment], [entry.stored.key for entry in action.merged]
        sources = [
            merge.Source(entry.stored.size, lambda key=entry.stored.key: self._payloads.pop(key), entry.share)
            for entry in action.merged
        ]
        norms = torch.stack([self._norms.pop(key) for key in keys])
        update, _ = state.step(action.control.settings, action.merged, sources, norms, action.base)
        decided = {name: getattr(action, name) for name in ("merged", "rejected", "sizes", "final", "slot", "tally")}
        self.heads[action.fragment] = commit = self.heads[action.fragment].model_copy(
            update=decided | {"version": action.base + 1, "hash": state.values.hash()}
        )
        self._merged.append([entry.steps for entry in action.merged])
        self._tell(e.Landed(commit))
        self.after(self._download_s, self._deliver, commit, update)

    def _deliver(self, commit: Commit, update: bytes) -> None:
        for learner in self._learners.values():
            learner.download(commit, update)
        self._wake()

    def _wake(self) -> None:
        for learner in self._learners.values():
            if learner.waiting:
                learner.attend()
                self._go_on(learner)
