"""A plain loop's learning rate, where its epochs are the whole run's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from farflung.integrations.auto.discovery import find_schedulers
from farflung.integrations.auto.plain_data import PlainData
from farflung.integrations.schedulers import Paced
from farflung.learner.model.optimizers import unwrap_optimizer


class PlainSchedule:
    """A scheduler that moves within a pass counts batches, and is kept at the run's. The others count epochs."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = [unwrap_optimizer(one) for one in optimizers]
        self._paced = [Paced(scheduler) for scheduler in find_schedulers(self._optimizers)]
        self._places = [one.place for one in self._paced]
        self._turns = [0] * len(self._paced)
        """Those that the script has given each within passes, over so many batches."""
        self._batches = 0
        self._last: tuple[int, int, list[float]] | None = None
        """The pass, the batches and the rates at the last step."""

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self._groups() if isinstance(group.get("lr"), float)]

    @contextmanager
    def kept(self) -> Iterator[None]:
        """The script's counters do not come from a save, so neither may the rates that follow from them."""
        before = [
            {key: value for key, value in group.items() if not isinstance(value, Tensor)} for group in self._groups()
        ]
        yield
        for group, values in zip(self._groups(), before, strict=True):
            group.update(values)

    def follow(self, data: PlainData) -> bool:
        """Before a step. False if the script sets the rate itself, from one batch to the next."""
        moves = [one.place - place for one, place in zip(self._paced, self._places, strict=True)]
        if self._last and self._last[0] == data.passes:
            if not any(moves) and self._rates() != self._last[2]:
                return False
            self._turns = [turns + move for turns, move in zip(self._turns, moves, strict=True)]
            self._batches += data.batches - self._last[1]
        for paced, turns in zip(self._paced, self._turns, strict=True):
            if turns and self._batches:
                a_batch = turns / self._batches
                last = data.total * a_batch - max(1, *moves)
                paced.move_to(max(0, int(min(data.shared.steps_done() * a_batch, last))))
        self._places, self._last = [one.place for one in self._paced], (data.passes, data.batches, self._rates())
        return True
