"""The status of a run, from one observation of it."""

from collections import Counter
from collections.abc import Iterator

from farflung.protocol.work import run_share, tally, work_done
from farflung.schema.data import DataPlan
from farflung.schema.records import Commit
from farflung_services.status.alerts import find_alerts
from farflung_services.status.learners import describe_learners, eligible
from farflung_services.status.models import (
    Alert,
    DataStatus,
    FragmentStatus,
    LearnerStatus,
    Rejection,
    RunState,
    Status,
    SynchronizerStatus,
)
from farflung_services.status.observer import Observation

_LATELY_S = 60.0
_ENDINGS = {"budget": "the token budget is spent", "data": "the data is used up", "stopped": "it was stopped"}
_URGENCY = ("unowned", "ending", "called", "grace", "loading", "merging", "training")


def build_status(seen: Observation) -> Status:
    settings, heard = seen.control.settings, seen.heard
    learners, fragments = describe_learners(seen), list(_fragments(seen))
    alerts = find_alerts(seen, learners, fragments)
    state, reason = _state(seen, learners, fragments, alerts)
    work = work_done(seen.heads, seen.control)
    done = tally(work, seen.plan)
    progress = run_share(done, settings.total_tokens, seen.plan)
    tokens = max(work.tokens, _forecast_tokens(seen))
    speed = sum(one.tokens_per_s or 0.0 for one in learners) if heard.audible else None
    tokens_left = max(0.0, work.tokens / progress - tokens) if progress else settings.total_tokens
    losses = [one.loss for one in learners if one.state == "active" and one.loss is not None]
    totals = [heartbeat.totals for _, heartbeat in heard.learners]
    held = _ratio(sum(one.held_s for one in totals), sum(one.elapsed_s for one in totals))
    overwritten = sum(one.overwritten_steps for one in totals)
    lost = sum((Counter(one.tokens_lost) for one in learners), Counter[str]())
    merged = sum(one.tokens_merged or 0 for one in learners)
    return Status(
        state=state,
        reason=reason,
        stopping=seen.control.end is not None and not seen.finished,
        warnings=tuple(alerts),
        time=seen.time,
        run=seen.manifest.run,
        store=seen.store,
        bus=heard.state,
        tokens=tokens,
        total_tokens=settings.total_tokens,
        budget_tokens=work.tokens,
        progress=progress,
        data=_data(seen.plan, done.examples, seen.repeats) if seen.plan else None,
        useful=_ratio(merged, merged + lost.total()),
        tokens_lost=dict(lost.most_common()),
        tokens_per_s=speed,
        finishes_in_s=tokens_left / speed if tokens_left is not None and speed and not seen.control.end else None,
        loss=sum(loss / len(losses) for loss in losses) if losses else None,
        goodput=None if held is None else 1 - held,
        overwritten=_ratio(overwritten, overwritten + sum(one.merged_steps for one in totals)),
        effective_h=seen.recent.effective_h,
        round_s=seen.recent.round_s,
        rounds=sum(head.version for head in seen.heads),
        last_commit_s_ago=min((max(0.0, seen.time - head.time) for head in seen.heads if head.version), default=None),
        quorum=settings.quorum,
        eligible=len(eligible(seen, learners)) if heard.audible else None,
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
                slow_path=lease.slow_path,
            )
            for age_s, lease in heard.leases
        ),
    )


def _ratio(part: float, whole: float) -> float | None:
    return min(1.0, part / whole) if whole else None


def _data(plan: DataPlan, examples: float, repeats: int) -> DataStatus:
    epochs = plan.total and plan.total / plan.length
    return DataStatus(length=plan.length, epochs=epochs, epoch=examples / plan.length, repeats=repeats)


def _forecast_tokens(seen: Observation) -> int:
    forecasts = [lease.forecast for _, lease in seen.heard.leases if lease.forecast and not seen.finished]
    return round(max((one.total.tokens for one in forecasts if one.generation == seen.control.generation), default=0))


def _fragments(seen: Observation) -> Iterator[FragmentStatus]:
    owners = seen.heard.owners()
    for head in seen.heads:
        index = head.fragment
        if index in seen.control.sealed:
            yield _fragment(head, phase="finished", reason=f"fragment {index} has had its last round")
        elif not seen.heard.audible:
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
                obstacle=view.obstacle,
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
        return "finished", _ENDINGS[control.end.reason]
    critical = [alert for alert in alerts if alert.critical]
    if critical and critical[0].code in ("bus_unreachable", "no_synchronizer", "synchronizer_problem"):
        return "waiting", critical[0].message
    if not fragments:
        return "waiting", "no learner has joined yet; the first one supplies the initial weights"
    if not control.started and not control.end:
        joined = sum(one.state not in ("lost", "left", "unknown") for one in learners)
        return "waiting", f"it starts when {control.settings.start_learners} learners have joined; {joined} are here"
    if critical:
        return "waiting", critical[0].message
    if not seen.heard.audible:
        age_s = max(0.0, seen.time - max(head.time for head in seen.heads))
        return "running" if age_s < _LATELY_S else "waiting", f"the last commit was {age_s:,.0f} s ago"
    if control.end:
        return "running", f"it is stopping; {min(fragments, key=lambda one: one.phase == 'finished').reason}"
    if blocked := [one for one in fragments if one.blocked]:
        return "waiting", blocked[0].reason
    urgent = min(fragments, key=lambda one: _URGENCY.index(one.phase) if one.phase in _URGENCY else len(_URGENCY))
    return "running", urgent.reason
