"""The demo in a terminal: a live view on a screen, and a line now and then in a pipe."""

import shlex
import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar

from farflung_services.cli.output import duration, figure, size
from farflung_services.cli.views import learner_table, text
from farflung_services.local.demo import Result
from farflung_services.status.models import Status

_LINE_EVERY_S = 3.0
_START_S = 30.0


class Show:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False) if console.is_interactive else None
        self._started = time.monotonic()
        self._last_line = ("", 0.0)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def tell(self, news: str, alarming: bool = False) -> None:
        self._console.print(text(news, "bold red" if alarming else ""), soft_wrap=True)

    def show(self, status: Status) -> None:
        now = time.monotonic()
        share = "" if status.progress is None else f" ({status.progress:.0%})"
        line = f"{now - self._started:3.0f} s  {status.tokens:,} tokens{share}  {status.rounds} rounds"
        line += "" if status.loss is None else f"  loss {status.loss:.3f}"
        starting = status.state == "waiting" and not status.tokens and now - self._started < _START_S
        reason = "the processes are starting" if starting else status.reason
        if self._live:
            width = min(72, self._console.width)
            bar = ProgressBar(total=status.total_tokens, completed=status.budget_tokens, width=width)
            news = text(f"{status.state}: {reason}", "yellow" if status.state == "waiting" else "dim")
            news.truncate(self._console.width, overflow="ellipsis")
            self._live.update(Group("", text(line), bar, "", news, "", learner_table(status.learners)), refresh=True)
        elif status.state != self._last_line[0] or now - self._last_line[1] >= _LINE_EVERY_S:
            self._last_line = (status.state, now)
            self.tell(line + ("" if status.state == "running" else f"  {status.state}: {reason}"))


def summarize(result: Result, console: Console) -> None:
    rows = {
        "Held-out loss": f"{result.initial_loss:.3f} before, {result.final_loss:.3f} after",
        "Trained": f"{result.parameters:,} parameters on {result.tokens:,} tokens, in {duration(result.seconds)}",
        "Rounds": f"{result.rounds:,}, with a goodput of {figure(result.goodput, '.1%')}",
        "Bytes moved": f"{size(result.bytes_up)} up, {size(result.bytes_down)} down",
        "Survived": f"the loss of {', '.join(result.killed)}" if result.killed else "",
        "Exported": result.export,
        "Look back": f"farflung history --store {shlex.quote(result.store)}",
    }
    console.print(text("\nA sample of what the model writes:\n", "bold"))
    console.print(text("\n".join(f"  | {line}" for line in result.sample.splitlines()) + "\n"), soft_wrap=True)
    for title, value in rows.items():
        if value:
            console.print(text(f"{title:<15}", "bold").append(text(value, "not bold")), soft_wrap=True)
