"""A simulation's failures as a CSV file, for other runs to replay."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path

from farflung.schema.errors import UsageError
from farflung_services.simulator.failures import Shift


def write_tape(path: Path, tape: Iterable[Shift]) -> None:
    try:
        with path.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(Shift._fields)
            writer.writerows(tape)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; give --tape a file in a writable folder") from None


def read_tape(path: Path) -> list[Shift]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; write one with `farflung simulate --tape`") from None
    if lines[:1] != [",".join(Shift._fields)]:
        raise UsageError(f"{path} is not a tape; its first line must be {','.join(Shift._fields)}")
    tape: list[Shift] = []
    for number, line in enumerate(lines[1:], start=2):
        if not line.strip():
            continue
        shift = _parse(line)
        if shift is None or shift.time_s < (tape[-1].time_s if tape else 0):
            raise UsageError(
                f"line {number} of {path} must hold a time no earlier than the one before, "
                "a learner's number, and a capacity from 0 to 1"
            )
        tape.append(shift)
    return tape


def _parse(line: str) -> Shift | None:
    try:
        time_s, learner, capacity = line.split(",")
        shift = Shift(float(time_s), int(learner), float(capacity))
    except ValueError:
        return None
    return shift if math.isfinite(shift.time_s) and shift.learner >= 0 and 0 <= shift.capacity <= 1 else None
