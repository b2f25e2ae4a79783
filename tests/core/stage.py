"""A coordinator with scripted learners around it, a store that always answers, and a clock that the test turns."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from farflung.core import events as e
from farflung.core.control import Change, Control, amend
from farflung.core.coordinator import Coordinator
from farflung.core.messages import Abandoned, Call, Notice, Progress
from farflung.core.records import Commit
from farflung.core.settings import Settings

TICK_S = 0.02
TOKENS_PER_STEP = 100
RUN = "0" * 8


@dataclass
class Learner:
    name: str
    step_s: float = 0.1
    upload_s: float = 0.0
    norm: float = 1.0
    fault: str | None = None
    tokens_per_step: int = TOKENS_PER_STEP
    state: str = "active"
    frozen: bool = False
    steps: int = 0
    serial: int = 0
    next_step_at: float = 0.0
    bases: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each fragment, the adopted version and the step at which it was adopted."""
    calls: dict[int, Call] = field(default_factory=dict)
    answered: set[Call] = field(default_factory=set)
    notices: dict[int, tuple[float, Notice]] = field(default_factory=dict)
    """Each with the time at which its upload ends."""
    slots: tuple[int, ...] = ()


class Stage:
    """`delays` says after how long each copy of a message arrives: none loses it, and two duplicate it."""

    def __init__(self, fragments: int = 1, merge_s: float = 0.0, **settings) -> None:
        self.control = Control(settings=Settings(**{"sync_every": 20} | settings), started=True)
        self.now, self.merge_s = 0.0, merge_s
        self.delays: Callable[[], list[float]] = lambda: [0.0]
        self.learners: dict[str, Learner] = {}
        self.heads = [Commit(run=RUN, token=RUN, time=0, fragment=f, version=0, hash="") for f in range(fragments)]
        self.log: list[tuple[float, e.Action]] = []
        self._numbers = itertools.count(1)
        self._checks: dict[str, tuple[float | None, str | None]] = {}
        self._to_learners: list[tuple[float, Learner, Call]] = []
        self.restart()

    def restart(self) -> None:
        """A new synchronizer takes over, knowing only what the store holds."""
        self.coordinator = Coordinator(self.control, self.now, first_call=1000 * next(self._numbers))
        self._inbox: list[tuple[float, e.Event]] = [(0, e.Owned(head, len(self.heads))) for head in self.heads]

    def join(self, name: str, **traits) -> Learner:
        learner = self.learners[name] = Learner(name, **traits)
        learner.bases = {head.fragment: (head.version, 0) for head in self.heads}
        learner.next_step_at = self.now + learner.step_s
        return learner

    def admin(self, action: str, **fields) -> None:
        self._amend(Change(action=action, **fields))

    def send(self, learner: Learner, fragment: int = 0, call: int = 0) -> None:
        base, adopted_at = learner.bases[fragment]
        steps, number = max(1, learner.steps - adopted_at), next(self._numbers)
        tokens, token = steps * learner.tokens_per_step, f"{number:08x}"
        self._checks[token] = (None if learner.fault else learner.norm, learner.fault)
        notice = Notice(fragment=fragment, base=base, serial=number, call=call, steps=steps, tokens=tokens, token=token)
        learner.notices[fragment] = (self.now + learner.upload_s, notice)

    def leave(self, learner: Learner) -> None:
        learner.state = "leaving"
        for head in self.heads:
            self.send(learner, head.fragment)

    def run(self, seconds: float) -> None:
        for _ in range(round(seconds / TICK_S)):
            self.tick()

    def run_until(self, condition: Callable[[], object], limit_s: float = 60) -> None:
        deadline = self.now + limit_s
        while not condition():
            assert self.now < deadline, [view.reason for view in self.coordinator.views(self.now)]
            self.tick()

    def tick(self) -> None:
        self.now += TICK_S
        for _, learner, call in self._due(self._to_learners):
            learner.calls[call.fragment] = call
        for learner in self.learners.values():
            if not learner.frozen:
                self._live(learner)
        for action in self.coordinator.advance([event for _, event in self._due(self._inbox)], self.now):
            assert action.reason
            self.log.append((self.now, action))
            self._perform(action)

    def _due(self, queue: list) -> list:
        due = [entry for entry in queue if entry[0] <= self.now]
        queue[:] = [entry for entry in queue if entry[0] > self.now]
        return due

    def _live(self, learner: Learner) -> None:
        if learner.state == "active" and self.now >= learner.next_step_at - 1e-9:
            learner.next_step_at = max(learner.next_step_at + learner.step_s, self.now)
            learner.steps += not self.control.holds(learner.name)
            for head in self.heads:
                self._serve(learner, head)
        learner.serial += 1
        progress = Progress(
            learner=learner.name,
            incarnation=1,
            serial=learner.serial,
            state=learner.state,
            steps=learner.steps,
            tokens=learner.steps * learner.tokens_per_step,
            step_s=learner.step_s,
            slots=learner.slots,
            notices=tuple(notice for at, notice in learner.notices.values() if at <= self.now),
        )
        self._inbox.extend((self.now + delay, e.Heard(progress)) for delay in self.delays())

    def _serve(self, learner: Learner, head: Commit) -> None:
        index, call = head.fragment, learner.calls.get(head.fragment)
        if index in learner.notices and learner.notices[index][0] > self.now - 2 * TICK_S:
            return
        if call and call.base == learner.bases[index][0] and call not in learner.answered:
            learner.answered.add(call)
            self.send(learner, index, call.call)
        elif head.version > learner.bases[index][0]:
            learner.bases[index] = (head.version, learner.steps)
            learner.notices.pop(index, None)

    def _perform(self, action: e.Action) -> None:
        match action:
            case e.Announce(Call() as call):
                for learner in self.learners.values():
                    self._to_learners.extend((self.now + delay, learner, call) for delay in self.delays())
            case e.Fetch(fragment, _, _, stored):
                self._inbox.append((0, e.Checked(fragment, stored.key, *self._checks[stored.key[-8:]])))
            case e.Amend(change):
                self._amend(change)
            case e.Merge() | e.RollBack():
                head = self.heads[action.fragment]
                assert action.base == head.version
                kept = {key: getattr(action, key, getattr(head, key)) for key in ("merged", "sizes", "final", "slot")}
                update = {"version": head.version + 1, "epoch": action.control.epoch, "tally": action.tally}
                self.heads[action.fragment] = head = head.model_copy(update=kept | update)
                self._inbox.append((self.now + self.merge_s, e.Landed(head)))

    def _amend(self, change: Change) -> None:
        self.control = amend(self.control, change)
        self._inbox.append((0, e.Controlled(self.control)))

    def actions(self, kind: type) -> list:
        return [action for _, action in self.log if isinstance(action, kind)]

    @property
    def merges(self) -> list[e.Merge]:
        return self.actions(e.Merge)

    def next_merge(self, limit_s: float = 60) -> e.Merge:
        count = len(self.merges)
        self.run_until(lambda: len(self.merges) > count, limit_s)
        return self.merges[count]

    @property
    def abandoned(self) -> list[Abandoned]:
        return [action.message for action in self.actions(e.Announce) if isinstance(action.message, Abandoned)]

    def call_times(self, fragment: int = 0) -> list[float]:
        first: dict[Call, float] = {}
        for at, action in self.log:
            if isinstance(action, e.Announce) and isinstance(action.message, Call):
                first.setdefault(action.message, at)
        return [at for call, at in first.items() if call.fragment == fragment]

    def view(self, fragment: int = 0):
        return self.coordinator.views(self.now)[fragment]


def names(merge: e.Merge) -> list[str]:
    return [entry.learner for entry in merge.merged]
