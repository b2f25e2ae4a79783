"""The data chain: which examples of a run's data set are trained, leased, or still to be handed out.

The epochs are laid end to end, and an example's place in that row is its *position*.
"""

from collections.abc import Iterable

from farflung.schema.wire import Count, Frozen, Name, Nonce

Span = tuple[Count, Count]
"""The positions from the first number up to, but without, the second."""


def size(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


class DataPlan(Frozen):
    """The first learner to bring data fixes this."""

    length: Count
    """Examples in an epoch, or a stream's shards."""
    total: Count | None
    """Positions in the whole run. None if it goes on for ever."""
    shuffle: bool = True
    shards: bool = False


class DataLease(Frozen):
    incarnation: Count
    written: Count
    """The number of the record in which its holder last wrote it."""
    untrained: tuple[Span, ...] = ()
    unmerged: tuple[Span, ...] = ()
    """Trained, but the work would be lost with the learner."""


class DataProgress(Frozen):
    """What heartbeats and the status say of the chain."""

    generation: Count = 0
    length: Count
    total: Count | None
    trained: Count
    repeats: Count = 0
    shards: bool = False

    @property
    def used_up(self) -> bool:
        return self.total is not None and self.trained >= self.total


class DataState(Frozen):
    """A position below `cursor` is in `returned`, in one lease, or done."""

    number: Count = 0
    generation: Count = 0
    plan: DataPlan
    cursor: Count = 0
    returned: tuple[Span, ...] = ()
    leases: dict[Name, DataLease] = {}  # noqa: RUF012
    repeats: Count = 0
    """At most this many were trained once more than planned. Nobody knows how far a lost learner had come."""

    @property
    def unleased(self) -> int | None:
        return None if self.plan.total is None else self.plan.total - self.cursor + size(self.returned)

    @property
    def progress(self) -> DataProgress:
        waiting = size(self.returned) + sum(size(lease.untrained) for lease in self.leases.values())
        return DataProgress(
            generation=self.generation,
            length=self.plan.length,
            total=self.plan.total,
            trained=max(0, self.cursor - waiting),
            repeats=self.repeats,
            shards=self.plan.shards,
        )


class DataRecord(Frozen):
    """It holds the whole state, so that a reader needs only the newest."""

    TAG = "Data"
    run: Nonce
    nonce: Nonce
    learner: Name
    reason: str
    state: DataState

    @property
    def oldest_format(self) -> int:
        return 2
