"""A run as one event file. A position is the file's length, so what an interrupted sender left is cut off."""

import os
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from farflung.ledger.ledger import Ledger
from farflung.schema.journal import Event
from farflung_services.trackers.interface import Point, Tracker


class TensorBoard(Tracker):
    def __init__(self, place: str, ledger: Ledger) -> None:
        folder, manifest = Path(place).expanduser(), ledger.manifest
        folder.mkdir(parents=True, exist_ok=True)
        self.address, self.marks_file = str(folder), folder / f".farflung-{manifest.run}.json"
        self._file = (folder / f"events.out.tfevents.{manifest.time:.0f}.farflung-{manifest.run}").open("ab")
        self.held, self._created_at = self._file.tell(), manifest.time

    def send(self, position: int, points: Sequence[Point], events: Sequence[Event]) -> int:
        self._file.truncate(position)
        # With an older version, TensorBoard would drop points whenever the tokens fall, as at a rollback.
        records = [] if position else [event_pb2.Event(wall_time=self._created_at, file_version="brain.Event:2")]
        for point in points:
            summary = summary_pb2.Summary(value=[summary_pb2.Summary.Value(tag=point.tag, simple_value=point.value)])
            records.append(event_pb2.Event(wall_time=point.time, step=point.tokens, summary=summary))
        for event in events:  # indented, so that Markdown shows it as it is
            summary = text_pb(f"events/{event.kind}", "    " + " ".join(event.message.splitlines()))
            records.append(event_pb2.Event(wall_time=event.time, step=event.tokens or 0, summary=summary))
        writer = RecordWriter(self._file)
        for record in records:
            writer.write(record.SerializeToString())
        self._file.flush()
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self, finished: bool) -> None:
        self._file.close()
