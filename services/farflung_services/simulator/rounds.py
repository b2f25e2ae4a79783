"""The synchronizer's round logic, driven by learners that follow a tape and carry no tensors.

Time goes in ticks of one step. Fragments are independent and alike, so one stands for all.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from farflung.core import events as e
from farflung.core.control import Control
from farflung.core.coordinator import Coordinator
from farflung.core.messages import Call, Notice, Progress
from farflung.core.records import Commit
from farflung.core.settings import Settings
from farflung_services.simulator.failures import Shift

FULL_STEP_TOKENS = 1_000_000
_RUN = "0" * 8


@dataclass(frozen=True)
class Rounds:
    commits: int
    learners_per_round: float
    merged: float
    """The share of trained tokens that reached a commit. The rest was overwritten in flight, or came too late."""


@dataclass
class _Learner:
    """An elastic learner keeps its step time and shrinks its batch. A stalled one is silent."""

    name: str
    capacity: float = 1.0
    steps: int = 0
    tokens: int = 0
    base: int = 0
    adopted_at: tuple[int, int] = (0, 0)
    notice: Notice | None = None
    arrives_at: int = 0

    def step(self, version: int, call: Call | None, interval: int, arrives_at: int) -> None:
        self.steps += 1
        self.tokens += round(FULL_STEP_TOKENS * self.capacity)
        if version > self.base:
            self.base, self.adopted_at, self.notice = version, (self.steps, self.tokens), None
        steps, tokens, sent = self.steps - self.adopted_at[0], self.tokens - self.adopted_at[1], self.notice
        if call is None or call.base != self.base or not steps:
            return
        if sent is None or sent.call != call.call or steps >= 2 * sent.steps + interval:
            self.arrives_at = arrives_at
            self.notice = Notice(
                fragment=0,
                base=self.base,
                serial=self.steps,
                call=call.call,
                steps=steps,
                tokens=tokens,
                token=f"{self.steps:08x}",
            )

    def progress(self, tick: int, step_s: float) -> Progress:
        return Progress(
            learner=self.name,
            incarnation=1,
            serial=tick,
            state="active",
            steps=self.steps,
            tokens=self.tokens,
            step_s=step_s,
            notices=(self.notice,) if self.notice and self.arrives_at <= tick else (),
        )


def run_rounds(
    tape: Iterable[Shift], learners: int, settings: Settings, steps: int, step_s: float, flight_steps: int
) -> Rounds:
    """`flight_steps` pass between sending and adopting when nobody is late; the upload takes all but one of them."""
    # Real heartbeats come between steps too, so a slow step must not read as silence.
    settings = settings.model_copy(update={"learner_timeout_s": max(settings.learner_timeout_s, 2 * step_s)})
    coordinator = Coordinator(Control(settings=settings, started=True), 0.0)
    head = Commit(run=_RUN, token=_RUN, time=0, fragment=0, version=0, hash="")
    crew, pending = [_Learner(f"learner-{number}") for number in range(learners)], deque(tape)
    inbox: list[e.Event] = [e.Owned(head, 1)]
    call: Call | None = None
    contributions = merged_tokens = trained_tokens = 0
    for tick in range(1, steps + 1):
        now = tick * step_s
        while pending and pending[0].time_s < now:
            shift = pending.popleft()
            crew[shift.learner].capacity = shift.capacity
        for learner in crew:
            if learner.capacity:
                learner.step(head.version, call, settings.sync_every, tick + flight_steps - 1)
                inbox.append(e.Heard(learner.progress(tick, step_s)))
        while actions := coordinator.advance(inbox, now):
            inbox = []
            for action in actions:
                match action:
                    case e.Announce(message):
                        call = message if isinstance(message, Call) else call
                    case e.Fetch(fragment, _, _, stored):
                        inbox.append(e.Checked(fragment, stored.key, norm=1.0))
                    case e.Merge():
                        head = head.model_copy(update={"version": head.version + 1, "merged": action.merged})
                        inbox.append(e.Landed(head))
                        contributions += len(action.merged)
                        merged_tokens += sum(entry.tokens for entry in action.merged)
                        trained_tokens = sum(learner.tokens for learner in crew)
        inbox = []
    return Rounds(head.version, contributions / max(1, head.version), merged_tokens / max(1, trained_tokens))
