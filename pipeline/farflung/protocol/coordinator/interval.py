"""`sync_every = auto`: the H that suits the measured round trip and the run's length.

Two costs pull against each other. Steps in flight are worth less than others, which asks for a long interval. The outer
optimizer needs enough rounds, which asks for a short one. docs/tuning.md holds the measurements.
"""

import math
from collections.abc import Collection

from farflung.protocol.coordinator.membership import Membership
from farflung.schema.messages import Heartbeat
from farflung.schema.settings import USUAL_INTERVAL, Settings

FLIGHTS_AN_INTERVAL = 3.0
FEWEST_FLIGHTS_AN_INTERVAL = 2.0
ENOUGH_ROUNDS = 50
FEW_ROUNDS = 15
"""With a fixed H, fewer than these earn a warning."""
SHORTEST = 4
TOLERANCE = 1.3
"""H stays as it is until the best value is this many times more or less."""


def run_steps(settings: Settings, heartbeats: Collection[Heartbeat], step_s: float) -> float | None:
    """The whole run's length at the present speed, in steps of `step_s`."""
    tokens_per_step = step_s * sum(heartbeat.tokens_per_s for heartbeat in heartbeats)
    return settings.total_tokens / tokens_per_step if settings.total_tokens and tokens_per_step else None


def most_rounds(settings: Settings, base: int, done: float) -> float:
    """How many rounds a fragment will have at most, if the share `done` of the run has led to the one after `base`.

    It errs on the long side: the first round may have come late, and an automatic H may yet fall to its shortest.
    """
    if done <= 0:
        return math.inf
    faster = max(1.0, settings.sync_every / SHORTEST) if settings.auto_sync_every else 1.0
    return base + 1 + (base + 2) * max(0.0, 1 / done - 1) * faster


def _typical_flight_s(heartbeats: Collection[Heartbeat]) -> float | None:
    """The median by tokens, so that one far or slow learner does not set the interval for all."""
    flights = sorted(
        (beat.flight_steps * beat.mean_step_s, beat.tokens_per_s) for beat in heartbeats if beat.flight_steps
    )
    left = sum(speed for _, speed in flights) / 2
    for flight_s, speed in flights:
        if (left := left - speed) <= 0:
            return flight_s
    return None


def better_interval(settings: Settings, membership: Membership) -> tuple[int, str] | None:
    """A new H and the reason for it, if the present one is far enough off."""
    if not settings.auto_sync_every or not membership.step_s:
        return None
    heartbeats = [membership.members[name].heartbeat for name in membership.weighted]
    pace_s = sorted(beat.mean_step_s for beat in heartbeats if beat.mean_step_s)[: settings.quorum]
    if not pace_s or (flight_s := _typical_flight_s(heartbeats)) is None:
        return None
    flight = flight_s / pace_s[-1]
    best, reason = max(USUAL_INTERVAL, FLIGHTS_AN_INTERVAL * flight), f"a round trip takes {flight:.1f} steps"
    if (steps := run_steps(settings, heartbeats, pace_s[-1])) and steps / ENOUGH_ROUNDS < best:
        best = min(best, max(steps / ENOUGH_ROUNDS, FEWEST_FLIGHTS_AN_INTERVAL * flight, SHORTEST))
        reason += f", and the budget allows about {steps:,.0f} steps"
    best = max(round(best), (settings.overlap or 0) + 1)
    if 1 / TOLERANCE <= best / settings.sync_every <= TOLERANCE:
        return None
    return best, f"sync_every goes from {settings.sync_every} to {best}, since {reason}"
