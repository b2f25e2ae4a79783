"""A synchronizer's decisions: events and a time go in, and actions come out."""

from collections import Counter
from collections.abc import Iterable, Iterator

from farflung.core import events as e
from farflung.core.control import Change, Control
from farflung.core.messages import RoundView
from farflung.core.records import Tally
from farflung.core.roster import Roster
from farflung.core.rounds import REPEAT_S, Round, Shared
from farflung.core.tokens import Counter as TokenCounter


class Coordinator:
    """Runs the rounds of the fragments that it is told it owns.

    `first_call` numbers its calls, and should be random, so that they differ from any other synchronizer's.
    """

    def __init__(self, control: Control, now: float, first_call: int = 0) -> None:
        self._shared = Shared(control, Roster(now), TokenCounter(), Counter(), first_call)
        self._rounds: dict[int, Round] = {}
        self._asked_at: dict[tuple[str, str, int], float] = {}
        self._follow(control)

    @property
    def control(self) -> Control:
        return self._shared.control

    @property
    def live(self) -> set[str]:
        return self._shared.roster.live

    def tally(self) -> Tally:
        return self._shared.counter.tally(self.live)

    def late(self) -> dict[str, int]:
        """Contributions dropped for an old base, for each learner that is still remembered."""
        shared = self._shared
        shared.late = Counter({name: count for name, count in shared.late.items() if name in shared.roster.members})
        return dict(shared.late)

    def views(self, now: float) -> list[RoundView]:
        return [self._rounds[index].view(now) for index in sorted(self._rounds)]

    def advance(self, events: Iterable[e.Event], now: float) -> list[e.Action]:
        for event in events:
            self._take(event, now)
        shared = self._shared
        shared.roster.refresh(now, shared.control, set(shared.counter.counted))
        actions = list(self._run_wide())
        for index in sorted(self._rounds):
            actions.extend(self._rounds[index].decide(now))
        self._asked_at = {what: at for what, at in self._asked_at.items() if now < at + REPEAT_S}
        return [action for action in actions if not isinstance(action, e.Amend) or self._is_new(action.change, now)]

    def _take(self, event: e.Event, now: float) -> None:
        shared = self._shared
        match event:
            case e.Heard(progress, age_s):
                shared.roster.hear(progress, now - age_s)
                shared.counter.hear(progress)
            case e.Deaf():
                shared.roster.excuse_silence(now)
            case e.Counted(tally):
                shared.counter.absorb(tally)
            case e.Controlled(control) if control.position > shared.control.position:
                self._follow(control)
            case e.Owned(head, fragments):
                shared.counter.absorb(head.tally)
                self._rounds[head.fragment] = Round(head, fragments, shared)
            case e.Released(fragment):
                self._rounds.pop(fragment, None)
            case e.Checked() if event.fragment in self._rounds:
                self._rounds[event.fragment].offers.checked(event, now)
            case e.Landed(commit) if commit.fragment in self._rounds:
                self._rounds[commit.fragment].landed(commit, now)

    def _follow(self, control: Control) -> None:
        self._shared.control = control
        self._shared.counter.absorb(Tally(epoch=control.epoch, total=control.tokens))

    def _run_wide(self) -> Iterator[e.Action]:
        control, total = self._shared.control, self._shared.counter.total
        settings, members = control.settings, self._shared.roster.members
        joined = sum(members[name].progress.state != "joining" for name in self.live)
        if not control.started and joined >= settings.start_learners:
            yield e.Amend(Change(action="start", reason=f"{joined} of {settings.start_learners} learners have joined"))
        if control.end is None and settings.total_tokens and total >= settings.total_tokens:
            reason = f"{total:,} tokens of {settings.total_tokens:,} are trained"
            yield e.Amend(Change(action="budget", tokens=total, since=control.epoch, reason=reason))

    def _is_new(self, change: Change, now: float) -> bool:
        """A change is asked for until it shows in the admin chain, but at most once a second."""
        what = (change.action, change.name, change.fragment)
        if what in self._asked_at:
            return False
        self._asked_at[what] = now
        return True
