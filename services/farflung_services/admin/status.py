"""The status of a run, from one observation of it."""

from collections.abc import Iterator

from farflung.core.records import Commit
from farflung_services.admin.alerts import find_alerts
from farflung_services.admin.learners import describe_learners, eligible
from farflung_services.admin.models import (
    Alert,
    FragmentStatus,
    LearnerStatus,
    Rejection,
    RunState,
    Status,
    SynchronizerStatus,
)
from farflung_services.admin.observer import Observation

_LATELY_S = 60.0
_URGENCY = ("unowned", "ending", "called", "grace", "loading", "merging", "training")


def build_status(seen: Observation) -> Status:
    settings, heard = seen.control.settings, seen.heard
    learners, fragments = describe_learners(seen), list(_fragments(seen))
    alerts = find_alerts(seen, learners, fragments)
    state, reason = _state(seen, learners, fragments, alerts)
    tokens = _tokens(seen)
    speed = sum(one.tokens_per_s or 0.0 for one in learners) if heard.state == "ok" else None
    tokens_left = settings.total_tokens and max(0, settings.total_tokens - tokens)
    losses = [one.loss for one in learners if one.state == "active" and one.loss is not None]
    totals = [progress.totals for _, progress in heard.learners]
    held = _ratio(sum(one.held_s for one in totals), sum(one.elapsed_s for one in totals))
    overwritten = sum(one.overwritten_steps for one in totals)
    return Status(
        state=state,
        reason=reason,
        warnings=tuple(alerts),
        time=seen.time,
        run=seen.manifest.run,
        store=seen.store,
        bus=heard.state,
        tokens=tokens,
        total_tokens=settings.total_tokens,
        tokens_per_s=speed,
        finishes_in_s=tokens_left / speed if tokens_left is not None and speed and not seen.control.end else None,
        loss=sum(loss / len(losses) for loss in losses) if losses else None,
        goodput=None if held is None else 1 - held,
        overwritten=_ratio(overwritten, overwritten + sum(one.merged_steps for one in totals)),
        effective_h=seen.recent.effective_h,
        round_s=seen.recent.round_s,
        rounds=sum(head.version for head in seen.heads),
        quorum=settings.quorum,
        eligible=len(eligible(seen, learners)) if heard.state == "ok" else None,
        settings=settings,
        checkpoints=tuple(seen.control.checkpoints.values()),
        learners=tuple(learners),
        fragments=tuple(fragments),
        synchronizers=tuple(
            SynchronizerStatus(
                name=lease.synchronizer,
                heard_s_ago=age_s,
                fragments=tuple(view.fragment for view in lease.rounds),
                problem=lease.problem,
            )
            for age_s, lease in heard.leases
        ),
    )


def _ratio(part: float, whole: float) -> float | None:
    return min(1.0, part / whole) if whole else None


def _tokens(seen: Observation) -> int:
    tallies = [head.tally for head in seen.heads] + [lease.tally for _, lease in seen.heard.leases]
    return max([seen.control.tokens, *(tally.total for tally in tallies if tally.epoch == seen.control.epoch)])


def _fragments(seen: Observation) -> Iterator[FragmentStatus]:
    oldest_first = sorted(seen.heard.leases, key=lambda post: -post[0])
    owners = {view.fragment: (age_s, lease, view) for age_s, lease in oldest_first for view in lease.rounds}
    for head in seen.heads:
        index = head.fragment
        if index in seen.control.sealed:
            yield _fragment(head, phase="finished", reason=f"fragment {index} has had its last round")
        elif seen.heard.state != "ok":
            yield _fragment(head, phase="unknown", reason=f"fragment {index}'s round cannot be seen without Redis")
        elif index not in owners:
            yield _fragment(head, phase="unowned", reason=f"fragment {index} waits for a synchronizer")
        else:
            age_s, lease, view = owners[index]
            if view.version < head.version and view.phase != "loading":  # the lease was posted before this commit
                reason = f"fragment {index} has just committed"
                yield _fragment(head, phase="training", reason=reason, synchronizer=lease.synchronizer)
                continue
            yield _fragment(
                head,
                phase=view.phase,
                reason=view.reason,
                blocked=view.blocked,
                synchronizer=lease.synchronizer,
                answered=view.answered,
                missing=view.missing,
                rejected=tuple(Rejection(learner=entry.learner, reason=entry.reason) for entry in view.rejected),
                grace_s=view.grace_s,
                grace_left_s=None if view.grace_left_s is None else max(0.0, view.grace_left_s - age_s),
            )


def _fragment(head: Commit, **round_: object) -> FragmentStatus:
    record = {"index": head.fragment, "version": head.version, "hash": head.hash, "committed_at": head.time}
    return FragmentStatus.model_validate(record | round_)


def _state(
    seen: Observation, learners: list[LearnerStatus], fragments: list[FragmentStatus], alerts: list[Alert]
) -> tuple[RunState, str]:
    control = seen.control
    if control.end and seen.finished:
        return "finished", "the token budget is spent" if control.end.reason == "budget" else "it was stopped"
    critical = [alert for alert in alerts if alert.critical]
    if critical and critical[0].code in ("bus_unreachable", "no_synchronizer", "synchronizer_problem"):
        return "waiting", critical[0].message
    if not fragments:
        return "waiting", "no learner has joined yet; the first one supplies the initial weights"
    if not control.started and not control.end:
        joined = sum(one.state not in ("lost", "left") for one in learners)
        return "waiting", f"it starts when {control.settings.start_learners} learners have joined; {joined} are here"
    if critical:
        return "waiting", critical[0].message
    if seen.heard.state != "ok":
        age_s = max(0.0, seen.time - max(head.time for head in seen.heads))
        return "running" if age_s < _LATELY_S else "waiting", f"the last commit was {age_s:,.0f} s ago"
    if blocked := [one for one in fragments if one.blocked]:
        return "waiting", blocked[0].reason
    urgent = min(fragments, key=lambda one: _URGENCY.index(one.phase) if one.phase in _URGENCY else len(_URGENCY))
    return "running", urgent.reason
