"""The adaptive grace window."""

import statistics
from collections import deque
from collections.abc import Collection

from farflung.protocol.coordinator.membership import Membership
from farflung.schema.settings import Settings

GAMMA = 0.8
MARGIN = 1.5
MIN_WINDOW_S = 0.05
MIN_CAP_S = 1.0
SAMPLES = 8


def interval_s(settings: Settings, membership: Membership) -> float:
    """No window is longer."""
    return max(MIN_CAP_S, settings.sync_every * membership.step_s)


class Grace:
    """Remembers how long rounds and answers have lately taken."""

    def __init__(self) -> None:
        self._quorum_s = 0.0
        self._sync_s = 0.0
        self._answers_s: dict[str, deque[float]] = {}
        self._silences_s: dict[str, float] = {}
        self._silent_again: set[str] = set()

    def saw_answer(self, learner: str, seconds: float) -> None:
        self._answers_s.setdefault(learner, deque(maxlen=SAMPLES)).append(seconds)
        self._silences_s.pop(learner, None)
        self._silent_again.discard(learner)

    def saw_silence(self, learner: str, seconds: float) -> None:
        """A round closed without it. It needs longer than this, and a late notice will say how much."""
        self._silent_again |= self._silences_s.keys() & {learner}
        self._silences_s[learner] = max(seconds, self._silences_s.get(learner, 0.0))

    def saw_round(self, quorum_s: float, sync_s: float, live: Collection[str]) -> None:
        self._quorum_s += (quorum_s - self._quorum_s) * (0.25 if self._quorum_s else 1)
        self._sync_s += (sync_s - self._sync_s) * (0.25 if self._sync_s else 1)
        self._answers_s = {name: samples for name, samples in self._answers_s.items() if name in live}
        self._silences_s = {name: seconds for name, seconds in self._silences_s.items() if name in live}
        self._silent_again &= self._silences_s.keys()

    def longest_answer_s(self) -> float:
        return max((max(samples) for samples in self._answers_s.values()), default=0.0)

    def window_s(
        self,
        settings: Settings,
        membership: Membership,
        missing: Collection[str],
        waiting: Collection[str],
        quorum_s: float,
    ) -> float:
        """How long those `waiting` wait for those `missing`, from a quorum that came `quorum_s` after the call."""
        if settings.grace != "adaptive":
            return settings.grace
        if settings.carries:
            return self._while_it_pays(settings, membership, missing, waiting, quorum_s)
        return self._while_there_is_hope(settings, membership, missing, quorum_s)

    def _samples_s(self, learner: str) -> list[float]:
        return [
            *self._answers_s.get(learner, ()),
            *([self._silences_s[learner]] if learner in self._silences_s else []),
        ]

    def _while_it_pays(
        self,
        settings: Settings,
        membership: Membership,
        missing: Collection[str],
        waiting: Collection[str],
        quorum_s: float,
    ) -> float:
        """Waiting spares a missing learner's interval of work from being late, and puts the others' steps in flight.

        A late token and one in flight lose about as much of their worth, so the best window saves most tokens.
        """
        cap = interval_s(settings, membership)
        beats = {name: membership.members[name].heartbeat for name in (*missing, *waiting)}
        batch = max((beat.tokens_per_s * beat.mean_step_s for beat in beats.values()), default=0.0)

        def speed(name: str) -> float:
            """One that has yet to time a step is taken to have the others' batch, and no shorter a step."""
            step_s = max(beats[name].step_s, beats[name].idle_s, membership.step_s)
            return (beats[name].tokens_per_s or (batch / step_s if step_s else 0.0)) * (name in membership.weighted)

        def usual_s(name: str) -> float:
            answers_s = self._answers_s.get(name) or [self._silences_s.get(name, 0.0)]
            silence_s = MARGIN * self._silences_s[name] if name in self._silent_again else 0.0
            return max(statistics.median_low(answers_s), silence_s, beats[name].step_s + quorum_s)

        arrivals = sorted((usual_s(name) - quorum_s, name) for name in missing)
        in_flight = sum(map(speed, waiting))
        saved = best = at_s = 0.0
        window = MIN_WINDOW_S
        for delay_s, name in arrivals:
            if delay_s >= cap:
                break
            saved += speed(name) * cap - in_flight * (delay_s - at_s)
            if saved >= best:
                break_even_s = at_s + cap * speed(name) / in_flight if in_flight else cap
                best, window = saved, max(window, break_even_s, MARGIN * delay_s)
            in_flight, at_s = in_flight + speed(name), delay_s
        return min(window, cap)

    def _while_there_is_hope(
        self, settings: Settings, membership: Membership, missing: Collection[str], quorum_s: float
    ) -> float:
        """Where late work is dropped, every learner that can answer within the cap is waited for."""
        cap = interval_s(settings, membership)
        slack = settings.overlap_steps * membership.step_s - (self._quorum_s + self._sync_s)
        # A learner that has stopped stepping, for an evaluation perhaps, is not waited for.
        stepping = [name for name in missing if membership.members[name].heartbeat.step_s <= cap]
        window = max(MIN_WINDOW_S, GAMMA * slack if stepping else 0.0)
        for name in stepping:
            if not (samples := self._samples_s(name)):
                return cap
            # Waiting for an answer that even the cap would miss only overwrites the others' steps.
            needed = [s for s in (*samples, membership.members[name].heartbeat.step_s + quorum_s) if s - quorum_s < cap]
            window = max(window, MARGIN * max(needed, default=0.0) - quorum_s)
        return min(window, cap)
