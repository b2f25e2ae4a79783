"""When to start a program again, and when to give up on it."""

from farflung.schema.messages import Heartbeat

STEADY_S = 60.0
LONGEST_WAIT_S = 30.0


class Crashes:
    def __init__(self) -> None:
        self.in_a_row = 0

    def note(self, age_s: float, worked: bool = True) -> float:
        """Returns how long to wait. A large model starts for minutes, so its age alone does not show that it worked."""
        self.in_a_row = 0 if worked and age_s >= STEADY_S else self.in_a_row + 1
        return min(LONGEST_WAIT_S, 2.0 ** min(self.in_a_row - 1, 10))


def is_stuck(heartbeat: Heartbeat, age_s: float, stalled_after_s: float) -> bool:
    """Its script takes no steps, as when one of its nodes is cut off, or the whole process has frozen."""
    return heartbeat.state != "left" and age_s + heartbeat.idle_s > stalled_after_s
