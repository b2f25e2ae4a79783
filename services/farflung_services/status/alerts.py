"""What is wrong with a run, and what to change. Those that stop commits come first."""

import math
import statistics
from collections.abc import Iterator, Sequence

from farflung.protocol.coordinator.interval import ENOUGH_ROUNDS, FEW_ROUNDS, run_steps
from farflung.protocol.coordinator.rounds import LAST_ROUND_S
from farflung.protocol.liveness import is_live, patience_s
from farflung.protocol.same_data import SAME_DATA, with_same_data
from farflung_services.status.history import RECENT_ROUNDS
from farflung_services.status.learners import eligible
from farflung_services.status.models import Alert, FragmentStatus, LearnerStatus
from farflung_services.status.observer import Observation

_LATE_ROUNDS = 8
_LATE_SHARE = 0.75
_MIN_ROUNDS = 4
_BEATING_S = 3.0
_STRETCH = 1.25
_LOST_NEWS_S, _CRASH_NEWS_S = 600.0, 86_400.0
_NAMED = 5
_OVERDUE = 3
_LOST_INTERVALS = 2


def find_alerts(seen: Observation, learners: list[LearnerStatus], fragments: list[FragmentStatus]) -> list[Alert]:
    alerts = list(_bus(seen))
    if not seen.finished:
        alerts += _synchronizers(seen, fragments)
        alerts += _broken(fragments)
        if seen.control.end is None:
            alerts += list(_quorum(seen, learners)) or _failing(fragments)
            alerts += [*_absences(learners), *_guards(seen), *_lateness(seen, learners), *_slow_link(seen, learners)]
            alerts += [*_waste(seen, learners), *_few_rounds(seen, learners), *_scripts(seen, learners)]
        alerts += [*_troubles(learners), *_unreadable(seen)]
        if not any(alert.critical for alert in alerts):
            alerts += _overdue(seen, learners, fragments)
    return sorted(alerts, key=lambda alert: not alert.critical)


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(map(str, names[:_NAMED])) + more


def _bus(seen: Observation) -> Iterator[Alert]:
    heard, settings = seen.heard, seen.control.settings
    slow = [(beat.learner, beat.slow_path) for age_s, beat in heard.learners if is_live(beat, age_s, settings)]
    slow += [(f"synchronizer {lease.synchronizer}", lease.slow_path) for _, lease in heard.leases]
    if reasons := {name: reason for name, reason in slow if reason}:
        first = next(iter(reasons))
        message = f"on the slow path, through the bucket: {listed(list(reasons))} ({first}: {reasons[first]})"
        yield Alert(code="slow_path", critical=False, message=message)
    if heard.audible:
        return
    if seen.heard.state == "unreachable":
        message = f"{seen.heard.problem}. Only what the store holds is shown"
        yield Alert(code="bus_unreachable", critical=not seen.finished, message=message)
    elif seen.heard.state == "not given" and not seen.finished:
        message = "no Redis is given or found, so only what the store holds is shown; set FARFLUNG_REDIS or --redis"
        yield Alert(code="bus_not_given", critical=False, message=message)


def _synchronizers(seen: Observation, fragments: list[FragmentStatus]) -> Iterator[Alert]:
    if not seen.heard.audible:
        return
    if not seen.heard.leases:
        yield Alert(code="no_synchronizer", critical=True, message="no synchronizer is alive; start `farflung sync`")
    elif unowned := [fragment.index for fragment in fragments if fragment.phase == "unowned"]:
        message = f"no synchronizer holds fragment {listed(unowned)}"
        if sum(lease.capacity + lease.reserve for _, lease in seen.heard.leases) < len(fragments):
            message += "; start another `farflung sync`, or raise --max-fragments"
            yield Alert(code="no_synchronizer", critical=True, message=message)
    covered = sum(lease.capacity for _, lease in seen.heard.leases) >= max(1, len(fragments))
    for _, lease in seen.heard.leases:
        if lease.problem:
            message = f"synchronizer {lease.synchronizer}: {lease.problem}" + covered * ". Another does its work"
            yield Alert(code="synchronizer_problem", critical=not covered, message=message)
        if lease.maintenance_problem:
            message = f"synchronizer {lease.synchronizer} cannot store snapshots or clean up, so the store will grow"
            yield Alert(code="maintenance_problem", critical=False, message=f"{message}: {lease.maintenance_problem}")


def _broken(fragments: list[FragmentStatus]) -> list[Alert]:
    remedy = ". If it cannot be mended, `farflung rollback` to a checkpoint"
    broken = [one.reason for one in fragments if one.obstacle == "failed"]
    return [Alert(code="fragment_failing", critical=True, message=reason + remedy) for reason in broken[:1]]


def _overdue(seen: Observation, learners: list[LearnerStatus], fragments: list[FragmentStatus]) -> Iterator[Alert]:
    """Whatever the cause. Owners and learners each time a version on their own clocks, in case the other restarts."""
    settings, able = seen.control.settings, {one.name for one in eligible(seen, learners)}
    beats = [heartbeat for _, heartbeat in seen.heard.learners if heartbeat.learner in able]
    clocks = [(view.waited_s, index, view.version) for index, (_, _, view) in seen.heard.owners().items()]
    clocks += [(s.seconds, s.fragment, s.version) for heartbeat in beats if (s := heartbeat.standstill)]
    standing = {(one.index, one.version): one for one in fragments if one.phase != "finished"}
    waited_s, index, version = max((clock for clock in clocks if clock[1:] in standing), default=(0.0, 0, 0))
    step_s = max(sorted(beat.mean_step_s or beat.step_s for beat in beats)[: settings.quorum], default=0.0)
    if settings.mode == "lockstep":
        step_s = max((beat.mean_step_s for beat in beats), default=0.0)
    round_s = max(seen.recent.round_s or 0.0, 0.0 if settings.grace == "adaptive" else settings.grace)
    usual_s = settings.sync_every * step_s + round_s
    if waited_s > max(patience_s(settings), _OVERDUE * usual_s) + (LAST_ROUND_S if seen.control.end else 0):
        fragment = standing[index, version]
        message = f"fragment {index} has not committed for {waited_s:.0f} s, though it should have: {fragment.reason}"
        message += f"; no answer from {listed(fragment.missing)}" if fragment.missing else ""
        yield Alert(code="not_committing", critical=True, message=message)


def _troubles(learners: list[LearnerStatus]) -> Iterator[Alert]:
    if stalled := [one for one in learners if one.state == "stalled"]:
        first = stalled[0]
        message = (
            f"alive, but not training: {listed([one.name for one in stalled])} ({first.name} {first.detail}); "
            "unless it is evaluating or compiling, see where its script hangs, and restart it"
        )
        yield Alert(code="learner_stalled", critical=False, message=message)
    if failing := [one for one in learners if one.problem]:
        others = f" (also failing: {listed([one.name for one in failing[1:]])})" if failing[1:] else ""
        yield Alert(code="learner_problem", critical=False, message=f"{failing[0].name}: {failing[0].problem}{others}")


def _unreadable(seen: Observation) -> Iterator[Alert]:
    unread = {entry.learner: entry.reason for last in seen.recent.newest for entry in last.commit.unread}
    if unread:
        names = sorted(unread)
        message = f"the synchronizer cannot read the work of {listed(names)}, so it is left out: {unread[names[0]]}"
        yield Alert(code="unreadable", critical=False, message=message)


def _guards(seen: Observation) -> Iterator[Alert]:
    """What they did in each fragment's last round."""
    rejected = {entry.learner: entry.reason for last in seen.recent.newest for entry in last.commit.rejected}
    if names := sorted(rejected.keys() - seen.control.quarantined.keys()):
        message = f"rejected and reset: {listed(names)} ({names[0]} as {rejected[names[0]]}); check its learning rate"
        yield Alert(code="rejected", critical=False, message=message)
    if names := sorted(seen.recent.guarded):
        message = (
            f"far out of line with the others, so cut back: {listed(names)} (the work of {names[0]} was "
            f"{seen.recent.guarded[names[0]]}); check its learning rate, data and tokens=, or if it is sound, raise "
            "outlier_ratio"
        )
        yield Alert(code="guarded", critical=False, message=message)


def _quorum(seen: Observation, learners: list[LearnerStatus]) -> Iterator[Alert]:
    quorum, able = seen.control.settings.quorum, len(eligible(seen, learners))
    if able >= quorum or not learners:
        return
    remedies = []
    if held := [one.name for one in learners if one.state in ("paused", "quarantined")]:
        remedies.append(f"resume {listed(held)}")
    if stalled := [one.name for one in learners if one.state == "stalled"]:
        remedies.append(f"restart {listed(stalled)}, which stopped stepping")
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
    failing = [one.reason for one in fragments if one.obstacle in ("nothing usable", "unreadable")]
    return [Alert(code="round_failing", critical=True, message=reason) for reason in failing[:1]]


def _absences(learners: list[LearnerStatus]) -> Iterator[Alert]:
    if quarantined := [one for one in learners if one.state == "quarantined"]:
        held = quarantined[0]
        message = (
            f"quarantined: {listed([one.name for one in quarantined])} ({held.name} was {held.detail}); "
            f"check its data and learning rate, then `farflung resume {held.name}`"
        )
        yield Alert(code="quarantined", critical=False, message=message)
    lost = [one.name for one in learners if one.cause == "lost" and (one.heard_s_ago or math.inf) < _LOST_NEWS_S]
    if lost:
        message = f"gone silent: {listed(lost)}; a learner rejoins when it is restarted with the same command"
        yield Alert(code="learner_lost", critical=False, message=message, learners=tuple(lost))
    crashed = {
        one.name: one.detail for one in learners if one.cause == "crashed" and (one.heard_s_ago or 0) < _CRASH_NEWS_S
    }
    if crashed:
        first, *others = crashed
        message = f"{first} {crashed[first]}" + (f" (also crashed: {listed(others)})" if others else "")
        yield Alert(
            code="learner_crashed", critical=False, message=f"{message}; its events say more", learners=tuple(crashed)
        )


def _waste(seen: Observation, learners: list[LearnerStatus]) -> Iterator[Alert]:
    """Over the life of a process. Rejections and a weight of zero have their own signs."""
    wasteful = []
    for one in learners:
        lost, merged = sum(one.tokens_lost.get(cause, 0) for cause in ("late", "overwritten")), one.tokens_merged or 0
        interval = seen.control.settings.sync_every * one.tokens / max(1, one.steps or 0)
        if one.state == "active" and one.weight and lost > max(merged, _LOST_INTERVALS * interval):
            wasteful.append((one.name, merged / (merged + lost)))
    if wasteful:
        message = (
            f"most of its work has failed to merge: {listed([name for name, _ in wasteful])} "
            f"({wasteful[0][1]:.0%} of {wasteful[0][0]}'s has merged); if it was not cut off, it is too slow or "
            "far for this interval, so raise sync_every or give it a smaller batch"
        )
        yield Alert(code="work_lost", critical=False, message=message)


def _scripts(seen: Observation, learners: list[LearnerStatus]) -> Iterator[Alert]:
    there = {one.name for one in learners if one.state not in ("lost", "left")}
    beats = [heartbeat for _, heartbeat in seen.heard.learners if heartbeat.learner in there]
    for names in with_same_data(beats)[:1]:
        yield Alert(code="same_data", critical=False, message=f"{listed(names)} {SAME_DATA}")
    if names := [beat.learner for beat in beats if beat.about.generated_name]:
        message = (
            f"a generated name does not survive a restart or a requeue, nor do its saves: {listed(names)}; "
            "set FARFLUNG_LEARNER"
        )
        yield Alert(code="generated_name", critical=False, message=message)


def _few_rounds(seen: Observation, learners: list[LearnerStatus]) -> Iterator[Alert]:
    settings, able = seen.control.settings, {one.name for one in eligible(seen, learners) if one.state == "active"}
    beats = [heartbeat for _, heartbeat in seen.heard.learners if heartbeat.learner in able]
    paces_s = sorted(beat.mean_step_s for beat in beats if beat.mean_step_s)
    if settings.auto_sync_every or not paces_s:
        return
    steps = run_steps(settings, beats, paces_s[: None if settings.mode == "lockstep" else settings.quorum][-1])
    if steps and FEW_ROUNDS > steps / settings.sync_every > max(head.version for head in seen.heads) * 2 - 1:
        message = (
            f"at H = {settings.sync_every} the budget leaves about {steps / settings.sync_every:.0f} rounds, too few "
            f"for a good model; use sync_every={max(1, round(steps / ENOUGH_ROUNDS))} or auto, or raise total_tokens"
        )
        yield Alert(code="few_rounds", critical=False, message=message)


def _lateness(seen: Observation, learners: list[LearnerStatus]) -> Iterator[Alert]:
    late = []
    for one in () if seen.control.settings.carries else learners:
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
    if not speeds or len(recent.attended) < max(_MIN_ROUNDS, min(2 * len(seen.heads), RECENT_ROUNDS)):
        return
    round_s = statistics.median_low(commit.round_s for commit in recent.attended)
    effective_h = statistics.median_low(commit.interval_steps for commit in recent.attended)
    round_steps = round_s * speeds[-1]
    # A pause or a lowered H also stretches the interval, but leaves the rounds themselves short.
    if effective_h > _STRETCH * settings.sync_every and round_steps > settings.sync_every / 2:
        message = (
            f"the link is too slow for H = {settings.sync_every}: a round takes {round_s:.2f} s, and "
            f"{effective_h:.0f} steps pass between versions; run `farflung set "
            f"sync_every={math.ceil(2 * max(round_steps, effective_h))}`, or move the store nearer"
        )
        yield Alert(code="link_too_slow", critical=False, message=message)
