"""What is wrong with a run, and what to change. Those that stop commits come first."""

import math
from collections.abc import Iterator, Sequence

from farflung_services.admin.learners import eligible
from farflung_services.admin.models import Alert, FragmentStatus, LearnerStatus
from farflung_services.admin.observer import Observation

_LATE_ROUNDS = 8
_LATE_SHARE = 0.75
_MIN_ROUNDS = 4
_BEATING_S = 3.0
_STRETCH = 1.25
_LOST_NEWS_S = 600.0
_NAMED = 5


def find_alerts(seen: Observation, learners: list[LearnerStatus], fragments: list[FragmentStatus]) -> list[Alert]:
    alerts = list(_bus(seen))
    if not seen.finished:
        alerts += _synchronizers(seen, fragments)
        if seen.control.end is None:
            alerts += list(_quorum(seen, learners)) or _failing(fragments)
            alerts += [*_absences(learners), *_lateness(seen, learners), *_slow_link(seen, learners)]
    return sorted(alerts, key=lambda alert: not alert.critical)


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(map(str, names[:_NAMED])) + more


def _bus(seen: Observation) -> Iterator[Alert]:
    if seen.heard.state == "unreachable":
        message = f"{seen.heard.problem}. Only what the store holds is shown"
        yield Alert(code="bus_unreachable", critical=not seen.finished, message=message)
    elif seen.heard.state == "not given" and not seen.finished:
        message = "no Redis is given, so only what the store holds is shown; set FARFLUNG_REDIS or --redis"
        yield Alert(code="bus_not_given", critical=False, message=message)


def _synchronizers(seen: Observation, fragments: list[FragmentStatus]) -> Iterator[Alert]:
    if seen.heard.state != "ok":
        return
    if not seen.heard.leases:
        yield Alert(code="no_synchronizer", critical=True, message="no synchronizer is alive; start `farflung sync`")
    elif unowned := [fragment.index for fragment in fragments if fragment.phase == "unowned"]:
        message = f"no synchronizer holds fragment {listed(unowned)}"
        if sum(lease.capacity for _, lease in seen.heard.leases) < len(fragments):
            message += "; start another `farflung sync`, or raise --max-fragments"
            yield Alert(code="no_synchronizer", critical=True, message=message)
    for _, lease in seen.heard.leases:
        if lease.problem:
            message = f"synchronizer {lease.synchronizer}: {lease.problem}"
            yield Alert(code="synchronizer_problem", critical=True, message=message)


def _quorum(seen: Observation, learners: list[LearnerStatus]) -> Iterator[Alert]:
    quorum, able = seen.control.settings.quorum, len(eligible(seen, learners))
    if able >= quorum or not learners:
        return
    remedies = []
    if held := [one.name for one in learners if one.state in ("paused", "quarantined")]:
        remedies.append(f"resume {listed(held)}")
    if weightless := [one.name for one in learners if one.weight == 0 and one.state != "left"]:
        remedies.append(f"raise the weight of {listed(weightless)} above zero")
    remedies.append(f"start {quorum - able} more learner{'s' * (quorum - able > 1)}")
    if able:
        remedies.append(f"lower it with `farflung set quorum={able}`")
    cause = f"only {able} learner{'s' * (able > 1)} can" if able else "no learner can"
    if weightless and not able:
        cause = "the total weight is zero, so no learner can"
    message = f"the quorum of {quorum} is unreachable, as {cause} count towards it; {', or '.join(remedies)}"
    yield Alert(code="quorum_unreachable", critical=True, message=message)


def _failing(fragments: list[FragmentStatus]) -> list[Alert]:
    """A synchronizer's own account of a round that had enough learners and yet committed nothing."""
    failing = [one.reason for one in fragments if one.blocked and "committed nothing" in one.reason]
    return [Alert(code="round_failing", critical=True, message=reason) for reason in failing[:1]]


def _absences(learners: list[LearnerStatus]) -> Iterator[Alert]:
    if quarantined := [one for one in learners if one.state == "quarantined"]:
        first = quarantined[0]
        message = (
            f"quarantined: {listed([one.name for one in quarantined])} ({first.name} was {first.detail}); "
            f"check its data and learning rate, then `farflung resume {first.name}`"
        )
        yield Alert(code="quarantined", critical=False, message=message)
    if lost := [one.name for one in learners if one.state == "lost" and (one.heard_s_ago or math.inf) < _LOST_NEWS_S]:
        message = f"gone silent: {listed(lost)}; a learner rejoins when it is restarted with the same command"
        yield Alert(code="learner_lost", critical=False, message=message)


def _lateness(seen: Observation, learners: list[LearnerStatus]) -> Iterator[Alert]:
    late = []
    for one in learners:
        marks = seen.recent.marks.get(one.name, "").replace(".", "")
        # One that has just died also misses every round, but sends neither heartbeats nor late work.
        answering = one.state == "active" and (one.heard_s_ago or 0) < _BEATING_S and marks.count("l") >= 2
        last = marks[-_LATE_ROUNDS:]
        if answering and last.count("l") + last.count("a") >= max(_MIN_ROUNDS, _LATE_SHARE * len(last)):
            late.append(one.name)
    if late:
        settings = seen.control.settings
        more_time = f"sync_every={2 * settings.sync_every}" if settings.grace == "adaptive" else "grace=adaptive"
        message = (
            f"almost always late, so its work is dropped: {listed(late)}; give rounds more time with "
            f"`farflung set {more_time}` or a fixed, longer grace, or raise the quorum to wait for it"
        )
        yield Alert(code="always_late", critical=False, message=message)


def _slow_link(seen: Observation, learners: list[LearnerStatus]) -> Iterator[Alert]:
    settings, recent = seen.control.settings, seen.recent
    speeds = sorted((one.steps_per_s for one in learners if one.steps_per_s), reverse=True)[: settings.quorum]
    if not speeds or recent.paced_rounds < _MIN_ROUNDS or not recent.effective_h or not recent.round_s:
        return
    round_steps = recent.round_s * speeds[-1]
    # A pause or a lowered H also stretches the interval, but leaves the rounds themselves short.
    if recent.effective_h > _STRETCH * settings.sync_every and round_steps > settings.sync_every / 2:
        message = (
            f"the link is too slow for H = {settings.sync_every}: a round takes {recent.round_s:.2f} s, and "
            f"{recent.effective_h:.0f} steps pass between versions; run `farflung set "
            f"sync_every={math.ceil(2 * max(round_steps, recent.effective_h))}`, or move the store nearer"
        )
        yield Alert(code="link_too_slow", critical=False, message=message)
