"""Which of the learners' saves is the newest."""

from collections.abc import Iterable

from farflung.schema import keys
from farflung.transport.store.interface import Entry


def newest_first(saves: Iterable[Entry], kind: str) -> list[Entry]:
    """The records of one kind, beginning with those of the learner that wrote last.

    One learner's go by their keys, which count up. Their times do not, since a slow upload can land after a later one.
    """
    records = sorted((entry for entry in saves if entry.key.endswith(f".{kind}")), key=lambda entry: entry.modified)
    wrote_at = {keys.learner_of_save(entry.key): entry.modified for entry in records}
    return sorted(records, key=lambda entry: (wrote_at[keys.learner_of_save(entry.key)], entry.key), reverse=True)
