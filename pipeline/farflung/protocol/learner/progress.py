"""A learner's view of how far the whole run has come."""

from farflung.protocol.learner.replica import ReplicaState
from farflung.protocol.tokens import Estimate
from farflung.schema.data import DataProgress
from farflung.schema.records import TokenCount


class RunProgress:
    """Each method takes the learner's own count of tokens, which is ahead of anything that the run has told it."""

    def __init__(self, replica: ReplicaState, incarnation: int) -> None:
        self._replica = replica
        self.trained, self._useful = Estimate(replica.name, incarnation), Estimate(replica.name, incarnation)
        self._counts_merged = replica.control.settings.budget_counts == "merged"
        self.data: DataProgress | None = None

    @property
    def data_is_used_up(self) -> bool:
        return self.data is not None and self.data.used_up and self.data.generation >= self._replica.control.generation

    @property
    def recorded(self) -> tuple[int, int]:
        return self.trained.recorded, self._useful.recorded

    def absorb(self, token_count: TokenCount) -> None:
        self.trained.absorb(token_count)
        if token_count.useful:
            self._useful.absorb(token_count.useful)

    def budget_tokens(self, tokens: int) -> int:
        """An estimate of the tokens that count towards the budget."""
        if self._counts_merged:
            return self._useful.value(self._replica.accounts.useful(tokens))
        return self.trained.value(tokens)

    def budget_is_spent(self, tokens: int, in_touch: bool) -> bool:
        """Only what is certain counts. A learner that is cut off cannot know that its own last work will merge."""
        if (total := self._replica.control.settings.total_tokens) is None:
            return False
        if self._counts_merged:
            return self._useful.at_least(self._replica.accounts.useful(tokens) if in_touch else 0) >= total
        return self.trained.at_least(tokens) >= total
