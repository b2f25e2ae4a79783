"""The contributions to one version of a fragment: which have come, which are sound, and what each weighs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from farflung.core import keys
from farflung.core.control import Control
from farflung.core.events import Checked, Fetch
from farflung.core.messages import Notice
from farflung.core.records import Merged, Rejected, Stored
from farflung.core.weighing import Size, merit, screen, shares

REFETCH_S = 1.0


@dataclass
class Offer:
    notice: Notice
    stored: Stored | None
    arrived_at: float
    fetch_at: float | None
    norm: float | None = None
    fault: str | None = None
    passed_over: bool = False
    """Whether it was there when a call ended without a commit."""

    @property
    def unchecked(self) -> bool:
        return self.stored is not None and self.norm is None and self.fault is None


@dataclass(frozen=True)
class Verdict:
    merged: tuple[Merged, ...]
    rejected: tuple[Rejected, ...]
    sizes: tuple[Size, ...]


class Offers:
    def __init__(self, fragment: int, base: int) -> None:
        self.fragment, self.base = fragment, base
        self.latest: dict[str, Offer] = {}

    def add(self, learner: str, notice: Notice, now: float) -> None:
        stored = None
        if notice.token is not None:
            key = keys.contribution(self.fragment, self.base, learner, notice.token)
            stored = Stored(key=key, hash=notice.hash, size=notice.size)
        self.latest[learner] = Offer(notice, stored, now, now)

    def fetches(self, now: float) -> Iterator[Fetch]:
        for learner, offer in self.latest.items():
            if offer.stored and offer.fetch_at is not None and offer.fetch_at <= now:
                offer.fetch_at = None
                yield Fetch(self.fragment, self.base, learner, offer.stored)

    def checked(self, event: Checked, now: float) -> None:
        for offer in self.latest.values():
            if offer.stored and offer.stored.key == event.key and offer.unchecked:
                offer.norm, offer.fault = event.norm, event.fault
                if offer.unchecked:
                    offer.fetch_at = now + REFETCH_S

    def answering(self, call: int, called_at: float) -> set[str]:
        """Work sent unasked since the call counts too, as it may have replaced an answer that will not come again."""
        return {
            learner
            for learner, offer in self.latest.items()
            if offer.notice.call == call or (not offer.notice.call and offer.arrived_at > called_at)
        }

    def weighty(self, control: Control) -> Mapping[str, Offer]:
        """Those that carry weight and have shown no fault so far."""
        return {
            learner: offer
            for learner, offer in self.latest.items()
            if offer.stored
            and offer.fault is None
            and not control.holds(learner)
            and control.weight(learner) > 0
            and merit(control.settings, offer.notice.steps, offer.notice.tokens) > 0
        }

    def carry_over(self, verdict: Verdict) -> None:
        """A call ended without a commit. Only what could have been merged counts towards the next."""
        self.latest = {entry.learner: self.latest[entry.learner] for entry in verdict.merged}
        for offer in self.latest.values():
            offer.passed_over = True

    def _sizes(self, control: Control) -> dict[str, Size]:
        weighty = sorted(self.weighty(control).items())
        return {name: (offer.norm, offer.notice.steps) for name, offer in weighty if offer.norm is not None}

    def usable(self, control: Control, recent: Sequence[Size]) -> int:
        """How many `judge` would merge, at a small part of its cost."""
        sizes = self._sizes(control)
        return len(sizes) - len(screen(sizes, recent).rejected)

    def judge(self, control: Control, recent: Sequence[Size]) -> Verdict:
        """What a round that closed now would merge and reject, each in name order."""
        sizes = self._sizes(control)
        screening = screen(sizes, recent)
        rejected = tuple(
            Rejected(learner=name, key=offer.stored.key, reason=reason)
            for name, offer in sorted(self.latest.items())
            if offer.stored and not control.holds(name) and (reason := offer.fault or screening.rejected.get(name))
        )
        names = [name for name in sizes if name not in screening.rejected]
        notices = [self.latest[name].notice for name in names]
        merits = [merit(control.settings, notice.steps, notice.tokens) for notice in notices]
        parts = shares(merits, [control.weight(name) for name in names]) if names else []
        merged = tuple(
            Merged(
                learner=name,
                stored=stored,
                steps=notice.steps,
                tokens=notice.tokens,
                weight=control.weight(name),
                share=share,
                norm=sizes[name][0],
                clip=screening.clipped.get(name, 1.0),
            )
            for name, notice, share in zip(names, notices, parts, strict=True)
            if (stored := self.latest[name].stored)
        )
        return Verdict(merged, rejected, screening.recent)
