"""Reading and checking the data chain."""

from farflung.ledger.ledger import Ledger
from farflung.protocol.data.chain import flaw
from farflung.schema import keys
from farflung.schema.data import DataRecord, DataState
from farflung.schema.errors import CorruptError


def data_at(ledger: Ledger, number: int) -> DataState:
    key = keys.data_record(number)
    if (record := ledger.read(key, DataRecord)) is None:
        raise ledger.gone(key, "data")
    if problem := flaw(record.state) if record.state.number == number else "it has another number":
        raise CorruptError(f"the stored object {key} is wrong: {problem}")
    return record.state


def newest_data(ledger: Ledger, known: DataState | None = None) -> DataState | None:
    """None if no learner has brought a data set."""
    start = known.number if known else 0
    number = ledger.chain_end(keys.data_record, start)
    return data_at(ledger, number) if number > start else known
