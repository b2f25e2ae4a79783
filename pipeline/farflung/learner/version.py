"""`farflung.Version`: which of a run's weights a model has been given."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

from farflung.learner.metric_logger import checked
from farflung.ledger.journal.writer import JournalWriter
from farflung.ledger.weights import PublishedModel
from farflung.schema.errors import UnavailableError
from farflung.schema.journal import EVALUATOR, key_of


@dataclass(frozen=True)
class Version:
    """Returned by `load`, and yielded by `follow`."""

    tokens: int
    """What all learners had trained on when the newest of these fragments was committed."""
    versions: tuple[int, ...]
    """Of each fragment."""
    _journal: JournalWriter = field(repr=False, compare=False)
    _time: float | None = field(repr=False, compare=False)
    """When the run stood there. None if a point for it would come out of turn."""
    _logged: set[str] = field(repr=False, compare=False)

    @classmethod
    def of(cls, model: PublishedModel, journal: JournalWriter, in_turn: bool = True) -> "Version":
        time = max(commit.time for commit in model.commits)
        return cls(model.tokens, model.versions, journal, time if in_turn else None, set())

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Record numbers for these weights, and add them to the run's curves. In an outage, they go with the next."""
        numbers = {name: float(value) for name, value in checked(values)}
        self._logged.update(numbers)
        self._journal.score(key_of(self.versions), numbers)
        for name, value in numbers.items() if self._time is not None else ():
            self._journal.point(name, EVALUATOR, value, self.tokens, self._time)
        try:
            self._journal.flush()
        except UnavailableError as error:
            logging.getLogger(__name__).warning("%s. What was logged is not stored yet", error)
