"""Who is in the run, and how far they have stepped."""

from collections import defaultdict
from dataclasses import dataclass

from farflung.core.control import Control
from farflung.core.messages import Notice, Progress

KEPT_ABSENT = 256
SETTLE_S = 3.0


@dataclass
class Member:
    progress: Progress
    heard_at: float
    position: float
    """Its place on the run's step clock."""
    credited: float = 0.0
    """Steps that the clock has carried it along since it was last heard."""


class Roster:
    """The learners as one synchronizer has heard them, and the step clock that they drive."""

    def __init__(self, now: float) -> None:
        self.members: dict[str, Member] = {}
        self.notices: dict[int, dict[str, tuple[int, Notice]]] = defaultdict(dict)
        """For each fragment, each learner's incarnation and latest notice."""
        self.live: set[str] = set()
        self.working: set[str] = set()
        """Live, unpaused and still training: those that a round waits for."""
        self.weighted: set[str] = set()
        """The working learners whose admin weight is above zero."""
        self.clock = 0.0
        """Steps of the K-th fastest learner."""
        self.step_s = 0.0
        self.unsure = False
        """Whether a learner named in the records may be live though we have not heard it yet."""
        self._born_at = now

    def hear(self, progress: Progress, at: float) -> None:
        member = self.members.get(progress.learner)
        if member is None or progress.incarnation > member.progress.incarnation:
            self.members[progress.learner] = Member(progress, at, self.clock)
        elif (progress.incarnation, progress.serial) > (member.progress.incarnation, member.progress.serial):
            if member.progress.state != "joining":  # restoring a save is not stepping
                member.position += max(0, progress.steps - member.progress.steps - member.credited)
            member.progress, member.heard_at, member.credited = progress, max(at, member.heard_at), 0.0
        else:
            return
        for notice in progress.notices:
            self.notices[notice.fragment][progress.learner] = (progress.incarnation, notice)

    def excuse_silence(self, now: float) -> None:
        """We could not listen, so the silence says nothing about the learners."""
        for name in self.live:
            self.members[name].heard_at = now

    def refresh(self, now: float, control: Control, recorded: set[str]) -> None:
        settings = control.settings
        self.live = {
            name
            for name, member in self.members.items()
            if member.progress.state != "left" and now - member.heard_at < settings.learner_timeout_s
        }
        self.working = {
            name
            for name in self.live
            if self.members[name].progress.state in ("ready", "active") and not control.holds(name)
        }
        self.unsure = now < self._born_at + SETTLE_S and not recorded <= self.members.keys()
        weighted = {name for name in self.working if control.weight(name) > 0}
        self._advance_clock(weighted, settings.quorum, settings.sync_every)
        self.weighted = weighted
        self._forget_absent()

    def _advance_clock(self, weighted: set[str], quorum: int, interval: int) -> None:
        members = [self.members[name] for name in weighted]
        if not members:
            return
        # The steps that a learner took while it was away must not set off every fragment's call at once,
        # unless everyone was away.
        lead = 0 if weighted & self.weighted else interval
        for name in weighted - self.weighted:
            self.members[name].position = min(self.members[name].position, self.clock + lead)
        rank = min(quorum, len(members)) - 1
        self.clock = max(self.clock, sorted((member.position for member in members), reverse=True)[rank])
        self.step_s = sorted(member.progress.step_s or float("inf") for member in members)[rank]
        if self.step_s == float("inf"):
            self.step_s = 0.0
        # Without this, a slow learner would have to make up its whole lag before it could take over the pace.
        slack = interval if weighted == self.weighted else 0
        for member in members:
            member.credited += max(0.0, self.clock - slack - member.position)
            member.position = min(max(member.position, self.clock - slack), self.clock + slack)

    def _forget_absent(self) -> None:
        if len(self.members) - len(self.live) <= KEPT_ABSENT:
            return
        absent = sorted(self.members.keys() - self.live, key=lambda name: (self.members[name].heard_at, name))
        for name in absent[:-KEPT_ABSENT]:
            del self.members[name]
            for notices in self.notices.values():
                notices.pop(name, None)
