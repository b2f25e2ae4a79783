"""What every kind of agent works with: its job's spec, signals and log."""

import os
import signal
import threading
import time
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from farflung.transport.redaction import SECRETS, SHORTEST_SECRET
from farflung_services.launch.agent.cloud import is_being_reclaimed
from farflung_services.launch.spec import JobSpec, Report

NOTICE_EVERY_S = 1.0
STOPPED = Report("stopped", "it was sent a signal")


class JobContext:
    def __init__(self, spec: JobSpec) -> None:
        self.spec, self._lock = spec, threading.Lock()
        self.signalled = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._notice)
        if spec.spot:
            threading.Thread(target=self._watch_for_notice, daemon=True).start()
        os.environ[SECRETS] = " ".join(spec.secrets)
        values = [os.environ.get(name, "") for name in spec.secrets]
        for url in [value for value in values if "://" in value]:
            with suppress(ValueError):
                password = urlsplit(url).password or ""
                values += [password, unquote(password)]
        lines = {line for line in "\n".join(values).splitlines() if len(line) >= SHORTEST_SECRET}
        self._secrets = sorted(lines, key=len, reverse=True)

    def _notice(self, *_: object) -> None:
        self.signalled = True

    def _watch_for_notice(self) -> None:
        while self.rest(NOTICE_EVERY_S):
            if is_being_reclaimed():
                self.say("farflung: the cloud is taking this machine back")
                self._notice()

    def rest(self, seconds: float) -> bool:
        """False once a signal has come."""
        until = time.monotonic() + seconds
        while not self.signalled and time.monotonic() < until:
            time.sleep(0.1)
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
        self.say(report.line(self.spec.ticket))
