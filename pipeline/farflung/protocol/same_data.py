"""Which learners train on the same data."""

from collections import defaultdict
from collections.abc import Iterable

from farflung.schema.messages import Heartbeat

SAME_DATA = (
    "began with the very same batches, so all but one waste their compute; "
    "take the data from a DataLoader or run.loader, or let its order follow from run.data_seed or $FARFLUNG_LEARNER"
)


def with_same_data(heartbeats: Iterable[Heartbeat]) -> list[list[str]]:
    groups = defaultdict(list)
    for heartbeat in heartbeats:
        if heartbeat.about.first_batches and heartbeat.state != "left":
            groups[heartbeat.about.first_batches].append(heartbeat.learner)
    return sorted(sorted(names) for names in groups.values() if len(names) > 1)
