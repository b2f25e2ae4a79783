"""The adaptive grace window."""

from collections import deque
from collections.abc import Collection

from farflung.core.roster import Roster
from farflung.core.settings import Settings

GAMMA = 0.8
MARGIN = 1.5
MIN_WINDOW_S = 0.05
MIN_CAP_S = 1.0
SAMPLES = 8


class Grace:
    """Remembers how long rounds and answers have lately taken."""

    def __init__(self) -> None:
        self._quorum_s = 0.0
        self._sync_s = 0.0
        self._answers_s: dict[str, deque[float]] = {}
        self._silences_s: dict[str, float] = {}

    def saw_answer(self, learner: str, seconds: float) -> None:
        self._answers_s.setdefault(learner, deque(maxlen=SAMPLES)).append(seconds)
        self._silences_s.pop(learner, None)

    def saw_silence(self, learner: str, seconds: float) -> None:
        """A round closed without it. It needs longer than this, and a late notice will say how much."""
        self._silences_s[learner] = max(seconds, self._silences_s.get(learner, 0.0))

    def saw_round(self, quorum_s: float, sync_s: float, live: Collection[str]) -> None:
        self._quorum_s += (quorum_s - self._quorum_s) * (0.25 if self._quorum_s else 1)
        self._sync_s += (sync_s - self._sync_s) * (0.25 if self._sync_s else 1)
        self._answers_s = {name: samples for name, samples in self._answers_s.items() if name in live}
        self._silences_s = {name: seconds for name, seconds in self._silences_s.items() if name in live}

    def longest_answer_s(self) -> float:
        return max((max(samples) for samples in self._answers_s.values()), default=0.0)

    def window_s(self, settings: Settings, roster: Roster, missing: Collection[str], quorum_s: float) -> float:
        """How long to wait for `missing`, counted from a quorum that came `quorum_s` after the call."""
        if settings.grace != "adaptive":
            return settings.grace
        cap = max(MIN_CAP_S, settings.sync_every * roster.step_s)
        slack = settings.overlap_steps * roster.step_s - (self._quorum_s + self._sync_s)
        # A learner that has stopped stepping, for an evaluation perhaps, is not waited for.
        stepping = [name for name in missing if roster.members[name].progress.step_s <= cap]
        window = max(MIN_WINDOW_S, GAMMA * slack if stepping else 0.0)
        for name in stepping:
            samples = list(self._answers_s.get(name, ()))
            if name in self._silences_s:
                samples.append(self._silences_s[name])
            if not samples:
                return cap
            # Waiting for an answer that even the cap would miss only overwrites the others' steps.
            needed = [s for s in (*samples, roster.members[name].progress.step_s + quorum_s) if s - quorum_s < cap]
            window = max(window, MARGIN * max(needed, default=0.0) - quorum_s)
        return min(window, cap)
