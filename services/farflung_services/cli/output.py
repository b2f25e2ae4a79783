"""Writing for people and for programs: plain text, figures and logs."""

import json
import logging
import sys
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

UNKNOWN = "-"


def plain(text: str) -> str:
    """Text that others wrote, without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else " " if c.isspace() else "\ufffd" for c in text)


def say(text: str) -> None:
    print(plain(text), flush=True)


def note(text: str) -> None:
    """For standard error, so that it never mixes with JSON."""
    print(plain(text), file=sys.stderr, flush=True)


def figure(value: float | None, spec: str = ",.0f") -> str:
    return UNKNOWN if value is None else format(value, spec)


def size(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.1f} {unit}"
    return f"{seconds:.0f} s"


def when(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s):%Y-%m-%d %H:%M:%S}"


def columns(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Rows under each other, with the columns in `right` aligned for numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([(str.rjust if n in right else str.ljust)(cell, widths[n]) for n, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(as_json: bool = False, level: int = logging.INFO) -> None:
    """Our own news at `level`, and other libraries' warnings, on standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("farflung", "farflung_services"):
        logging.getLogger(name).setLevel(level)


def report_failure(message: str) -> None:
    """A command's last words, as a log line if the logs are JSON."""
    if any(isinstance(handler.formatter, JsonFormatter) for handler in logging.getLogger().handlers):
        logging.getLogger("farflung").error("%s", message)
    else:
        note(f"error: {message}")
