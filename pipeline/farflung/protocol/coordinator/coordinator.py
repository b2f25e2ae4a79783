"""A synchronizer's decisions: events and a time go in, and actions come out."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from farflung.protocol.coordinator import events as e
from farflung.protocol.coordinator.account import Account
from farflung.protocol.coordinator.interval import IntervalTuner
from farflung.protocol.coordinator.membership import Membership
from farflung.protocol.coordinator.rounds import REPEAT_S, Round, Shared
from farflung.protocol.work import data_share, tally, work_done
from farflung.schema.control import AdminAction, ControlState
from farflung.schema.messages import Forecast, Heartbeat, RoundView
from farflung.schema.records import Tally


def _fragment_of(event: e.Event) -> int | None:
    match event:
        case e.ContributionChecked(fragment):
            return fragment
        case e.CommitWritten(commit) | e.CommitSeen(commit):
            return commit.fragment
    return None


class Coordinator:
    """Runs the rounds of the fragments that it is told it owns.

    `first_call` numbers its calls, and should be random, so that they differ from any other synchronizer's.
    """

    def __init__(self, control: ControlState, now: float, first_call: int = 0) -> None:
        self._shared = Shared(control, Membership(now), Account(), Counter(), first_call)
        self._rounds: dict[int, Round] = {}
        self._asked_at: dict[tuple[str, str, int], float] = {}
        self._waited: dict[int, tuple[int, float]] = {}
        """Each fragment's version, and `_expected_s` when that came. It outlasts a reload."""
        self._expected_s = 0.0
        """A clock that runs while the fragments should be moving."""
        self._tuner = IntervalTuner()
        self._now = now

    @property
    def control(self) -> ControlState:
        return self._shared.control

    @property
    def live(self) -> set[str]:
        return self._shared.membership.live

    def version(self, fragment: int) -> int:
        """The newest that the account holds, or -1."""
        head = self._shared.account.heads.get(fragment)
        return head.version if head else -1

    def tokens(self) -> int:
        """With those in flight, for the curves."""
        forecast, control = self._shared.forecast(), self._shared.control
        if forecast:
            return round(forecast.total.tokens)
        return work_done(list(self._shared.account.heads.values()), control).tokens

    def forecast(self) -> Forecast | None:
        """Only the owner of fragment 0 makes one, so that learners hear a single voice."""
        if 0 not in self._rounds:
            return None
        doubtful = {name for round_ in self._rounds.values() for name in round_.doubtful(self._now)}
        return self._shared.forecast(doubtful)

    def heard(self, now: float) -> list[tuple[float, Heartbeat]]:
        return [(now - member.heard_at, member.heartbeat) for member in self._shared.membership.members.values()]

    def late(self) -> dict[str, int]:
        """Contributions dropped for an old base, for each learner that is still remembered."""
        shared = self._shared
        shared.late = Counter({name: count for name, count in shared.late.items() if name in shared.membership.members})
        return dict(shared.late)

    def views(self, now: float) -> list[RoundView]:
        return [
            self._rounds[index].view(now, self._expected_s - self._waited[index][1]) for index in sorted(self._rounds)
        ]

    def restarted(self, now: float) -> dict[str, int]:
        return self._shared.membership.restarted(now)

    def stranded(self) -> set[str]:
        return {name for round_ in self._rounds.values() for name in round_.stranded()}

    def advance(self, events: Sequence[e.Event], now: float) -> list[e.Action]:
        """News of single fragments leaves the other rounds to the next tick. A large model has hundreds."""
        concerned = {_fragment_of(event) for event in events}
        for event in events:
            self._take(event, now)
        shared = self._shared
        shared.membership.refresh(now, shared.control, self._recorded_learners())
        rounds = self._rounds.keys() if not events or None in concerned else self._rounds.keys() & concerned
        self._count_waiting(rounds, now)
        actions = list(self._run_wide())
        for index in sorted(rounds):
            actions.extend(self._rounds[index].decide(now))
        self._asked_at = {what: at for what, at in self._asked_at.items() if now < at + REPEAT_S}
        return [
            action
            for action in actions
            if not isinstance(action, e.RecordAction) or self._is_new(action.admin_action, now)
        ]

    def _recorded_learners(self) -> set[str]:
        first = self._shared.account.heads.get(0)
        return set(first.work.learners) if first else set()

    def _count_waiting(self, fragments: Iterable[int], now: float) -> None:
        control = self._shared.control
        expected = control.end is not None or (control.started and bool(self._shared.membership.weighted))
        self._expected_s += (now - self._now) * expected
        self._now = now
        for index in fragments:
            version = self._rounds[index].head.version
            if self._waited.get(index, (-1, 0.0))[0] != version or index in control.sealed:
                self._waited[index] = (version, self._expected_s)

    def _take(self, event: e.Event, now: float) -> None:
        shared = self._shared
        match event:
            case e.HeartbeatReceived(heartbeat, age_s):
                shared.membership.hear(heartbeat, now - age_s)
            case e.BusUnavailable():
                shared.membership.excuse_silence(now)
            case e.CommitSeen(commit, fragments):
                shared.account.see(commit, fragments)
            case e.ControlStateRead(control) if control.position > shared.control.position:
                shared.control = control
            case e.FragmentAcquired(head, fragments):
                shared.account.see(head, fragments)
                self._rounds[head.fragment] = Round(head, fragments, shared)
            case e.FragmentReleased(fragment):
                self._rounds.pop(fragment, None)
            case e.ContributionChecked() if event.fragment in self._rounds:
                self._rounds[event.fragment].candidates.checked(event, now)
            case e.CommitWritten(commit) if commit.fragment in self._rounds:
                self._rounds[commit.fragment].committed(commit, now)

    def _run_wide(self) -> Iterator[e.Action]:
        control, membership = self._shared.control, self._shared.membership
        settings = control.settings
        joined = sum(membership.members[name].heartbeat.state != "joining" for name in self.live)
        if not control.started and joined >= settings.start_learners:
            reason = f"{joined} of {settings.start_learners} learners have joined"
            yield e.RecordAction(AdminAction(action="start", reason=reason))
        work = self._shared.account.done(control.generation)
        if control.end or work is None:
            return
        plan = membership.plan()
        done = tally(work, plan)
        if settings.total_tokens and work.tokens >= settings.total_tokens:
            reason = f"the commits hold {work.tokens:,} tokens of {settings.total_tokens:,}"
            yield e.RecordAction(
                AdminAction(action="budget", tokens=work.tokens, since=control.generation, reason=reason)
            )
        elif plan and data_share(done, plan) == 1:
            reason = f"the commits hold {done.examples / plan.length:g} epochs of the data"
            yield e.RecordAction(
                AdminAction(action="data", tokens=work.tokens, since=control.generation, reason=reason)
            )
        elif 0 in self._rounds:
            yield from self._tune(done, data_share(done, plan))

    def _tune(self, done: Tally, share_of_data: float | None) -> Iterator[e.Action]:
        settings = self._shared.control.settings
        total_tokens: float | None = settings.total_tokens
        if share_of_data:  # the data's end is a budget like any other
            total_tokens = min(done.tokens / share_of_data, total_tokens or math.inf)
        heartbeats = {name: member.heartbeat for name, member in self._shared.membership.members.items()}
        self._tuner.see(self._rounds[0].head, heartbeats, settings.sync_every)
        better = self._tuner.better_interval(settings, total_tokens)
        if better:
            yield e.RecordAction(AdminAction(action="tune", settings={"sync_every": better[0]}, reason=better[1]))

    def _is_new(self, admin_action: AdminAction, now: float) -> bool:
        """A change is asked for until it shows in the admin chain, but at most once a second."""
        what = (admin_action.action, admin_action.name, admin_action.fragment)
        if what in self._asked_at:
            return False
        self._asked_at[what] = now
        return True
