"""A synchronizer's decisions: events and a time go in, and actions come out."""

from collections import Counter
from collections.abc import Iterable, Iterator

from farflung.protocol.coordinator import events as e
from farflung.protocol.coordinator.interval import better_interval
from farflung.protocol.coordinator.membership import Membership
from farflung.protocol.coordinator.rounds import REPEAT_S, Round, Shared
from farflung.protocol.tokens import MAX_TOTAL, recorded_count
from farflung.protocol.tokens import Counter as TokenCounter
from farflung.schema.control import AdminAction, ControlState
from farflung.schema.messages import Heartbeat, RoundView
from farflung.schema.records import TokenCount


class Coordinator:
    """Runs the rounds of the fragments that it is told it owns.

    `first_call` numbers its calls, and should be random, so that they differ from any other synchronizer's.
    """

    def __init__(self, control: ControlState, now: float, first_call: int = 0) -> None:
        counter = TokenCounter(useful=TokenCounter() if control.settings.budget_counts == "merged" else None)
        self._shared = Shared(control, Membership(now), counter, Counter(), first_call)
        self._rounds: dict[int, Round] = {}
        self._asked_at: dict[tuple[str, str, int], float] = {}
        self._waited: dict[int, tuple[int, float]] = {}
        """Each fragment's version, and how long it has stood while it should have moved. It outlasts a reload."""
        self._now = now
        self._follow(control)

    @property
    def control(self) -> ControlState:
        return self._shared.control

    @property
    def live(self) -> set[str]:
        return self._shared.membership.live

    def token_count(self) -> TokenCount:
        return self._shared.counter.token_count(self.live)

    def heard(self, now: float) -> list[tuple[float, Heartbeat]]:
        return [(now - member.heard_at, member.heartbeat) for member in self._shared.membership.members.values()]

    def late(self) -> dict[str, int]:
        """Contributions dropped for an old base, for each learner that is still remembered."""
        shared = self._shared
        shared.late = Counter({name: count for name, count in shared.late.items() if name in shared.membership.members})
        return dict(shared.late)

    def views(self, now: float) -> list[RoundView]:
        return [self._rounds[index].view(now, self._waited[index][1]) for index in sorted(self._rounds)]

    def restarted(self, now: float) -> dict[str, int]:
        return self._shared.membership.restarted(now)

    def stranded(self) -> set[str]:
        return {name for round_ in self._rounds.values() for name in round_.stranded()}

    def advance(self, events: Iterable[e.Event], now: float) -> list[e.Action]:
        for event in events:
            self._take(event, now)
        shared = self._shared
        shared.membership.refresh(now, shared.control, set(shared.counter.counted))
        self._count_waiting(now)
        actions = list(self._run_wide())
        for index in sorted(self._rounds):
            actions.extend(self._rounds[index].decide(now))
        self._asked_at = {what: at for what, at in self._asked_at.items() if now < at + REPEAT_S}
        return [
            action
            for action in actions
            if not isinstance(action, e.RecordAction) or self._is_new(action.admin_action, now)
        ]

    def _count_waiting(self, now: float) -> None:
        control = self._shared.control
        expected = control.end is not None or (control.started and bool(self._shared.membership.weighted))
        passed_s, self._now = (now - self._now) * expected, now
        for index, round_ in self._rounds.items():
            version, waited_s = self._waited.get(index, (-1, 0.0))
            goes_on = version == round_.head.version and index not in control.sealed
            self._waited[index] = (round_.head.version, waited_s + passed_s if goes_on else 0.0)

    def _take(self, event: e.Event, now: float) -> None:
        shared = self._shared
        match event:
            case e.HeartbeatReceived(heartbeat, age_s):
                shared.membership.hear(heartbeat, now - age_s)
                shared.counter.hear(heartbeat)
            case e.BusUnavailable():
                shared.membership.excuse_silence(now)
            case e.TokenCountReceived(token_count):
                shared.counter.absorb(token_count)
            case e.ControlStateRead(control) if control.position > shared.control.position:
                self._follow(control)
            case e.FragmentAcquired(head, fragments):
                shared.counter.absorb(head.token_count)
                self._rounds[head.fragment] = Round(head, fragments, shared)
            case e.FragmentReleased(fragment):
                self._rounds.pop(fragment, None)
            case e.ContributionChecked() if event.fragment in self._rounds:
                self._rounds[event.fragment].candidates.checked(event, now)
            case e.CommitWritten(commit) if commit.fragment in self._rounds:
                self._rounds[commit.fragment].committed(commit, now)

    def _follow(self, control: ControlState) -> None:
        self._shared.control = control
        self._shared.counter.absorb(recorded_count(control))

    def _run_wide(self) -> Iterator[e.Action]:
        control, counter = self._shared.control, self._shared.counter
        total = (counter.useful or counter).total
        settings, members = control.settings, self._shared.membership.members
        joined = sum(members[name].heartbeat.state != "joining" for name in self.live)
        if not control.started and joined >= settings.start_learners:
            yield e.RecordAction(
                AdminAction(action="start", reason=f"{joined} of {settings.start_learners} learners have joined")
            )
        if control.end is None and settings.total_tokens and total >= settings.total_tokens:
            reason = f"{total:,} tokens of {settings.total_tokens:,} are {settings.budget_counts}"
            yield e.RecordAction(AdminAction(action="budget", tokens=total, since=control.generation, reason=reason))
        if control.end is None and (data := self._shared.membership.data(control.generation)) and data.used_up:
            reason = f"all {data.trained / max(1, data.length):g} epochs of the data are trained"
            yield e.RecordAction(AdminAction(action="data", since=control.generation, reason=reason))

        if 0 in self._rounds and control.end is None and (better := self._better_interval()):
            yield e.RecordAction(AdminAction(action="tune", settings={"sync_every": better[0]}, reason=better[1]))

    def _better_interval(self) -> tuple[int, str] | None:
        shared = self._shared
        data = shared.membership.data(shared.control.generation)
        settings = shared.control.settings
        if data and data.total and data.trained and shared.counter.total:  # the data's end is a budget like any other
            tokens = min(shared.counter.total * data.total // data.trained, settings.total_tokens or MAX_TOTAL)
            settings = settings.model_copy(update={"total_tokens": tokens})
        return better_interval(settings, shared.membership)

    def _is_new(self, admin_action: AdminAction, now: float) -> bool:
        """A change is asked for until it shows in the admin chain, but at most once a second."""
        what = (admin_action.action, admin_action.name, admin_action.fragment)
        if what in self._asked_at:
            return False
        self._asked_at[what] = now
        return True
