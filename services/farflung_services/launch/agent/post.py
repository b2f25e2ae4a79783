"""An agent's orders, its signals, and the job's log."""

import os
import signal
import threading
import time
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from farflung_services.launch.orders import Orders, Report

SHORTEST_SECRET = 6
STOPPED = Report("stopped", "it was sent a signal")


class Post:
    def __init__(self, orders: Orders) -> None:
        self.orders, self._lock = orders, threading.Lock()
        self.signalled = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._notice)
        values = [os.environ.get(name, "") for name in orders.secrets]
        for url in [value for value in values if "://" in value]:
            with suppress(ValueError):
                values += [password := urlsplit(url).password or "", unquote(password)]
        pieces = {piece for value in values for piece in value.splitlines() if len(piece) >= SHORTEST_SECRET}
        self._secrets = sorted(pieces, key=len, reverse=True)

    def _notice(self, *_: object) -> None:
        self.signalled = True

    def rest(self, seconds: float) -> bool:
        """False once a signal has come."""
        until = time.monotonic() + seconds
        while not self.signalled and (left_s := until - time.monotonic()) > 0:
            time.sleep(min(0.1, left_s))
        return not self.signalled

    def say(self, line: str) -> None:
        """A script may well print its environment."""
        for secret in self._secrets:
            line = line.replace(secret, "[secret]")
        data = f"{line}\n".encode(errors="replace")
        with self._lock, suppress(OSError):  # a full disk must not end the job
            while data:
                data = data[os.write(1, data) :]

    def report(self, report: Report) -> None:
        self.say(report.line(self.orders.ticket))
