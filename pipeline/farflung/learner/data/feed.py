"""A learner's share of the data, as every one of its ranks sees it."""

from collections.abc import Callable
from typing import Any

from farflung.learner.data.leasing import Leasing, Ticket, check_plan
from farflung.learner.driver import Driver
from farflung.learner.model.replica import Replica
from farflung.protocol.data.holder import Holder
from farflung.schema.data import DataPlan


class Feed:
    """All ranks make the same calls in the same order. The leader answers, and does not wait for the others."""

    def __init__(self, replica: Replica, driver: Driver | None) -> None:
        self.replica, self._driver = replica, driver
        self._leasing: Leasing | None = None
        self.plan: DataPlan | None = None
        self.stop_reason: str | None = None

    def open(self, plan: DataPlan, draw_size: int) -> None:
        def lead() -> dict[str, Any]:
            assert self._driver is not None
            self._leasing = self._leasing or Leasing(self._driver, plan, draw_size)
            self._leasing.holder.draw_size = draw_size
            return self._leasing.holder.state.plan.model_dump()

        self.plan = DataPlan(**self.replica.calls.lead(lead))
        self.replica.ranks.agree(lambda: check_plan(self.plan or plan, plan))

    def _ask(self, question: Callable[[Leasing], Any]) -> Any:
        return self.replica.calls.lead(lambda: self._leasing and question(self._leasing))

    def tell(self, news: Callable[[Holder], None]) -> None:
        if self._leasing:
            with self._leasing.lock:
                news(self._leasing.holder)

    def draw(self, fewest: int) -> Ticket | None:
        ticket: Ticket | None = self._ask(lambda leasing: leasing.draw(fewest))
        return ticket

    def draw_repeats(self) -> Ticket:
        def question(leasing: Leasing) -> Ticket:
            with leasing.lock:
                return leasing.holder.draw_repeats()

        ticket: Ticket = self._ask(question)
        return ticket

    def await_more(self) -> bool:
        self.stop_reason = self._ask(Leasing.await_more)
        return self.stop_reason is None

    def note_if_used_up(self) -> None:
        """For a trainer that stops by its own count. If it has just trained the last of the data, that is why."""
        self.stop_reason = self.stop_reason or self._ask(Leasing.report)

    def trained(self) -> int:
        """On the leader, an estimate of the positions that all learners have trained."""
        if self._leasing is None:
            return 0
        with self._leasing.lock:
            return self._leasing.holder.trained

    def step(self, steps: int) -> None:
        if self._leasing:
            self._leasing.step(steps)

    def leave(self) -> None:
        if self._leasing:
            self._leasing.leave()

    def close(self, merged: bool) -> None:
        if self._leasing:
            self._leasing.close(merged)
