"""Each learner's line of the status, from its heartbeat, the admin chain and the recent commits."""

from typing import Any

from farflung.core.messages import Progress
from farflung_services.admin.models import LastRejection, LearnerState, LearnerStatus
from farflung_services.admin.observer import Observation

SHOWN_ABSENT = 256


def describe_learners(seen: Observation, also: str | None = None) -> list[LearnerStatus]:
    """Everyone who is heard, held, reweighted or in the recent records, and `also`; in name order."""
    control = seen.control
    beats = {progress.learner: (age_s, progress) for age_s, progress in seen.heard.learners}
    recorded: dict[str, tuple[int, int]] = {}
    for head in seen.heads:
        for name, count in head.tally.counted.items():
            if name not in beats:
                recorded[name] = max(count, recorded.get(name, count))
    rejections = seen.recent.rejections | {
        entry.learner: LastRejection(fragment=view.fragment, version=view.version + 1, reason=entry.reason)
        for _, lease in seen.heard.leases
        for view in lease.rounds
        for entry in view.rejected
    }
    steered = {*control.paused, *control.quarantined, *control.weights, *([also] if also else [])}
    learners = []
    for name in sorted({*beats, *recorded, *seen.recent.marks, *steered}):
        if name in beats:
            figures = _heard(seen, *beats[name])
        else:
            figures = _unheard(seen, name) | {"tokens": recorded.get(name, (0, 0))[1]}
        learners.append(
            LearnerStatus(
                name=name,
                held=control.holds(name),
                weight=control.weight(name),
                share=seen.recent.shares.get(name, 0.0),
                last_rejection=rejections.get(name),
                **figures,
            )
        )
    absent = [one for one in learners if one.state in ("lost", "left") and one.heard_s_ago and one.name not in steered]
    forgotten = {one.name for one in sorted(absent, key=lambda one: one.heard_s_ago or 0)[SHOWN_ABSENT:]}
    return [one for one in learners if one.name not in forgotten]


def _hold(seen: Observation, name: str) -> tuple[LearnerState, str] | None:
    if name in seen.control.quarantined:
        return "quarantined", seen.control.quarantined[name]
    return ("paused", "") if name in seen.control.paused else None


def _unheard(seen: Observation, name: str) -> dict[str, Any]:
    silence = "it has not been heard" if seen.heard.state == "ok" else "nothing can be heard without Redis"
    state, detail = ("left", "") if seen.finished else _hold(seen, name) or ("lost", silence)
    return {"state": state, "detail": detail}


def _state(seen: Observation, age_s: float, progress: Progress) -> tuple[LearnerState, str]:
    if progress.state == "left":
        return "left", progress.phase
    if age_s >= seen.control.settings.learner_timeout_s:
        return "lost", f"silent for {age_s:.0f} s"
    if hold := _hold(seen, progress.learner):
        return hold
    if progress.state == "paused":
        return "joining", "catching up after a pause"
    if progress.state == "joining" or (progress.state == "ready" and not seen.control.started):
        return "joining", progress.phase
    return "active", "leaving" if progress.state == "leaving" else ""


def _heard(seen: Observation, age_s: float, progress: Progress) -> dict[str, Any]:
    state, detail = _state(seen, age_s, progress)
    totals, active = progress.totals, state == "active"
    return {
        "state": state,
        "detail": detail,
        "region": progress.region,
        "incarnation": progress.incarnation,
        "heard_s_ago": age_s,
        "steps": progress.steps,
        "tokens": progress.tokens,
        "steps_per_s": 1 / progress.step_s if active and progress.step_s > 1e-9 else None,
        "tokens_per_s": progress.tokens_per_s if active else None,
        "loss": None if state == "lost" else progress.loss,
        "tokens_merged": round(totals.merged_tokens),
        "tokens_late": round(totals.late_tokens),
        "tokens_overwritten": round(totals.overwritten_tokens),
        "bytes_up": totals.bytes_up,
        "bytes_down": totals.bytes_down,
        "goodput": max(0.0, 1 - totals.held_s / totals.elapsed_s) if totals.elapsed_s else None,
        "longest_hold_s": totals.longest_hold_s,
    }


def eligible(seen: Observation, learners: list[LearnerStatus]) -> list[LearnerStatus]:
    """Those who can fill a quorum, or soon will. Without the bus, all whom the admin chain does not rule out."""
    states = ("joining", "active") if seen.heard.state == "ok" else ("lost",)
    return [one for one in learners if one.state in states and one.weight > 0]
