"""Each learner's line of the status, from its heartbeat, the admin chain and the recent commits."""

from typing import Any

from farflung.protocol.chronicle import parting
from farflung.protocol.liveness import presence
from farflung.schema.journal import Ending
from farflung.schema.messages import Fault, Heartbeat
from farflung_services.status.models import LastRejection, LearnerState, LearnerStatus
from farflung_services.status.observer import Observation

SHOWN_ABSENT = 256
_FAULTS = {
    "upload": "its uploads fail: ",
    "download": "its downloads fail: ",
    "listen": "it cannot hear calls: ",
    "poll": "it cannot read the run's state: ",
    "save": "its saves fail: ",
    "data": "it cannot lease data: ",
}


def describe_learners(seen: Observation, also: str | None = None) -> list[LearnerStatus]:
    """Everyone who is heard, held, reweighted or in the recent records, and `also`; in name order."""
    control = seen.control
    beats = {heartbeat.learner: (age_s, heartbeat) for age_s, heartbeat in seen.heard.learners}
    recorded: dict[str, tuple[int, int]] = {}
    for head in seen.heads:
        for name, (incarnation, tokens, _) in head.work.learners.items():
            recorded[name] = max((incarnation, tokens), recorded.get(name, (0, 0)))
    rejections = seen.recent.rejections | {
        entry.learner: LastRejection(fragment=view.fragment, version=view.version + 1, reason=entry.reason)
        for _, lease in seen.heard.leases
        for view in lease.rounds
        for entry in view.rejected
    }
    steered = {*control.paused, *control.quarantined, *control.weights, *([also] if also else [])}
    endings = {name: ending for _, lease in seen.heard.leases for name, ending in lease.endings.items()}
    learners = []
    for name in sorted({*beats, *endings, *recorded, *seen.recent.marks, *steered}):
        if name in beats:
            figures = _heard(seen, *beats[name])
        else:
            figures = _unheard(seen, name) | {"tokens": recorded.get(name, (0, 0))[1]}
        if name in endings:
            figures |= _ended(seen, endings[name], figures)
        learners.append(
            LearnerStatus(
                name=name,
                held=control.holds(name),
                weight=control.weight(name),
                share=seen.recent.shares.get(name, 0.0),
                last_rejection=rejections.get(name),
                guarded=seen.recent.guarded.get(name, ""),
                **figures,
            )
        )
    absent = [one for one in learners if one.state in ("lost", "left") and one.heard_s_ago and one.name not in steered]
    forgotten = {one.name for one in sorted(absent, key=lambda one: one.heard_s_ago or 0)[SHOWN_ABSENT:]}
    return [one for one in learners if one.name not in forgotten]


def _ended(seen: Observation, ending: Ending, figures: dict[str, Any]) -> dict[str, Any]:
    """What the journal says, unless the learner has been heard since."""
    is_heard = "incarnation" in figures
    if is_heard and (figures["incarnation"] != ending.incarnation or figures["state"] not in ("left", "lost")):
        return {}
    if is_heard:
        return {"cause": ending.cause} | ({"detail": ending.what} if ending.cause != "lost" else {})
    state = "lost" if ending.cause == "lost" else "left"
    age_s = max(1.0, seen.time - ending.time)
    return {
        "state": state,
        "cause": ending.cause,
        "detail": ending.what,
        "heard_s_ago": age_s,
        "incarnation": ending.incarnation,
    }


def _hold(seen: Observation, name: str) -> tuple[LearnerState, str] | None:
    if name in seen.control.quarantined:
        return "quarantined", seen.control.quarantined[name]
    return ("paused", "") if name in seen.control.paused else None


def _unheard(seen: Observation, name: str) -> dict[str, Any]:
    """The records do not say who has left, so one that Redis has forgotten is not called lost."""
    silence = "Redis holds no word of it" if seen.heard.audible else "nothing can be heard without Redis"
    state, detail = ("left", "") if seen.finished else _hold(seen, name) or ("unknown", silence)
    return {"state": state, "detail": detail}


def _state(seen: Observation, age_s: float, heartbeat: Heartbeat) -> tuple[LearnerState, str]:
    found = presence(heartbeat, age_s, seen.control.settings)
    if found == "left":
        return "left", heartbeat.phase
    if found == "lost":
        return "lost", f"silent for {age_s:.0f} s"
    if hold := _hold(seen, heartbeat.learner):
        return hold
    if found == "stalled":
        return "stalled", f"has not called run.step for {heartbeat.idle_s:.0f} s"
    if heartbeat.state == "paused":
        return "joining", "catching up after a pause"
    if heartbeat.state == "joining" or (heartbeat.state == "ready" and not seen.control.started):
        return "joining", heartbeat.phase
    return "active", {"leaving": "leaving", "draining": "waits for the last work to merge"}.get(heartbeat.state, "")


def _describe_fault(fault: Fault) -> str:
    return _FAULTS.get(fault.duty, "") + fault.message


def _heard(seen: Observation, age_s: float, heartbeat: Heartbeat) -> dict[str, Any]:
    state, detail = _state(seen, age_s, heartbeat)
    totals, active = heartbeat.totals, state == "active"
    lost = {cause: round(tokens) for cause, tokens in totals.lost_tokens.items() if tokens >= 1}
    return {
        "state": state,
        "detail": detail,
        "cause": parting(heartbeat) if state == "left" else "lost" if state == "lost" else None,
        "problem": "" if state in ("lost", "left") else "; ".join(map(_describe_fault, heartbeat.faults)),
        "slow_path": heartbeat.slow_path,
        "region": heartbeat.about.region,
        "host": heartbeat.about.host,
        "incarnation": heartbeat.incarnation,
        "heard_s_ago": age_s,
        "steps": heartbeat.steps,
        "tokens": heartbeat.tokens,
        "steps_per_s": 1 / heartbeat.step_s if active and heartbeat.step_s > 1e-9 else None,
        "tokens_per_s": heartbeat.tokens_per_s if active else None,
        "loss": None if state == "lost" else heartbeat.loss,
        "tokens_merged": round(totals.merged_tokens),
        "tokens_late": lost.get("late", 0),
        "tokens_overwritten": sum(lost.values()) - lost.get("late", 0),
        "tokens_in_flight": round(totals.in_flight_tokens),
        "tokens_lost": lost,
        "bytes_up": totals.bytes_up,
        "bytes_down": totals.bytes_down,
        "goodput": max(0.0, 1 - totals.held_s / totals.elapsed_s) if totals.elapsed_s else None,
        "longest_hold_s": totals.longest_hold_s,
    }


def eligible(seen: Observation, learners: list[LearnerStatus]) -> list[LearnerStatus]:
    """Those who can fill a quorum, or soon will. Without the bus, all whom the admin chain does not rule out."""
    states = ("joining", "active") if seen.heard.audible else ("unknown",)
    return [one for one in learners if one.state in states and one.weight > 0]
