"""What a learner's last heartbeat says of it. Synchronizers, clean-up and the status all decide that here."""

from typing import Literal

from farflung.schema.messages import Heartbeat
from farflung.schema.settings import Settings

TIMEOUTS_TO_STALL = 3
STEPS_TO_STALL = 5

Presence = Literal["left", "lost", "stalled", "present"]


def patience_s(settings: Settings) -> float:
    """How long something that is alive may fail to move before the others stop counting on it."""
    return TIMEOUTS_TO_STALL * settings.learner_timeout_s


def presence(heartbeat: Heartbeat, age_s: float, settings: Settings) -> Presence:
    """A stalled learner still sends heartbeats, but its script has stopped calling `run.step`."""
    if heartbeat.state == "left":
        return "left"
    if age_s >= settings.learner_timeout_s:
        return "lost"
    if heartbeat.idle_s > max(patience_s(settings), STEPS_TO_STALL * heartbeat.mean_step_s):
        return "stalled"
    return "present"


def is_live(heartbeat: Heartbeat, age_s: float, settings: Settings) -> bool:
    return presence(heartbeat, age_s, settings) in ("present", "stalled")


def cannot_answer(heartbeat: Heartbeat, settings: Settings) -> bool:
    """Whether it has lately failed at something that an answer needs. An old failure earns it another chance."""
    return any(
        fault.duty in ("upload", "download", "listen") and fault.age_s < patience_s(settings)
        for fault in heartbeat.faults
    )
