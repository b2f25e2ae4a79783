"""Links and timing for studies that give the time in flight in steps, and not as latency and bandwidth."""

import math

from farflung.transport.runtime import Timing
from farflung_services.simulator.harness.links import Link, Request

HEARING_STEPS = 0.0137
"""How long a message takes to reach the synchronizer. An odd share of a step, so that no call arrives just as the
learners end a step, when some would answer it at once and the rest a step later."""


def learner_link(flight_steps: int, step_s: float) -> Link:
    """Over this link, a learner adopts a round's result `flight_steps` after it sent its work, if nobody is late.

    The upload and the download share that time, less half a step in which the synchronizer does its part.
    """
    transfer_s = max(0.0, flight_steps - 0.5) * step_s / 2

    def delay(request: Request) -> None:
        if request.key.startswith(("contributions/", "updates/")):
            request.process.sleep(transfer_s)

    link = Link()
    link.before.append(delay)
    return link


def synchronizer_link(step_s: float) -> Link:
    def delay(request: Request) -> None:
        if request.operation == "listen":
            request.process.sleep(HEARING_STEPS * step_s)

    link = Link()
    link.after.append(delay)
    return link


def sparse_timing(beat_s: float) -> Timing:
    """A heartbeat at this interval, and little else. It suits a bus that loses nothing and a single synchronizer."""
    return Timing(
        tick_s=min(0.9, 2 * beat_s),
        renew_s=1.5,
        poll_s=60.0,
        listen_s=math.inf,
        beats_per_interval=1,
        longest_beat_s=beat_s,
        post_s=5.0,
    )
