"""Child processes that are started again when they end, and never outlive this one. For `up`, `demo` and `launch`."""

import math
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import psutil

from farflung.schema.errors import FarflungError, UsageError

PYTHON = (sys.executable, "-P", "-m")
"""-P keeps modules in the working directory from shadowing ours."""
FARFLUNG = (*PYTHON, "farflung_services.cli")
STEADY_S = 60.0
"""A start that has worked for this long ends a row of crashes."""
LONGEST_WAIT_S = 30.0
START_S, START_RETRIES = 300.0, 2
LAST_LINES = 15
_MARK = "FARFLUNG_START"
_LIFELINE = ("/bin/sh", "-c", 'read _; kill -s KILL -- "-$0" 2>/dev/null')
"""Kills a process group when its input closes. The kernel closes that however this process dies."""


class Child:
    """A program in a session of its own. Each line of its output goes to `write`.

    Secrets go in `env`, since every user of the machine can read the command.
    """

    def __init__(self, name: str, command: Sequence[str], env: Mapping[str, str], write: Callable[[str], None]) -> None:
        self.name, self.command, self._env, self._write = name, command, env, write
        self.crashes = 0
        """In a row."""
        self.start()

    def start(self) -> None:
        self._mark = os.urandom(8).hex()
        try:
            self._process = subprocess.Popen(
                self.command,
                env={"PYTHONUNBUFFERED": "1", **self._env, _MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"cannot run {self.command[0]!r}: {error.strerror}") from None
        lifeline = [*_LIFELINE, str(self._process.pid)]
        self._lifeline = subprocess.Popen(lifeline, stdin=subprocess.PIPE, start_new_session=True)
        self._started_at, self._restart_at = time.monotonic(), math.inf
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._reader = threading.Thread(target=self._relay, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def _relay(self, output: Iterable[str]) -> None:
        for line in output:
            self.last_lines.append(line.rstrip("\n"))
            self._write(line.rstrip("\n"))

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def status(self) -> int | None:
        return self._process.poll()

    @property
    def ending(self) -> str:
        code = self.status or 0
        return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"

    def failure(self) -> FarflungError:
        what = "did not start in time" if self.status is None else self.ending
        self.stop()
        return FarflungError("\n".join([f"{self.name} {what}; its last lines were:", *self.last_lines]))

    def count_crash(self, worked_s: float) -> float:
        """Returns how long to wait before the next start, which doubles with each crash in a row."""
        self.crashes = 0 if worked_s >= STEADY_S else self.crashes + 1
        return min(LONGEST_WAIT_S, 0.25 * 2.0 ** min(self.crashes, 10))

    def restart_in(self, wait_s: float) -> None:
        self.stop()
        self._restart_at = time.monotonic() + wait_s

    def tend(self) -> str:
        """Keeps it running, however it ends, if called often. Returns what there is to tell."""
        if time.monotonic() >= self._restart_at:
            self.start()
            return f"restarted {self.name}"
        if self.status is None or self._restart_at < math.inf:
            return ""
        wait_s = self.count_crash(self.age_s)
        self.restart_in(wait_s)
        said = f"; it last said: {self.last_lines[-1]}" if self.last_lines and self.status > 0 else ""
        return f"{self.name} {self.ending}, and is started again in {wait_s:g} s{said}"

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_S
        while not is_ready():
            self.tend()
            if self.crashes > START_RETRIES or time.monotonic() > deadline:
                raise self.failure()
            time.sleep(0.05)

    def stop(self, grace_s: float = 0.0) -> None:
        """SIGTERM, and after `grace_s` SIGKILL. Returns once nothing of it is left to hold a GPU or a port."""
        deadline = time.monotonic() + grace_s
        if grace_s and self.status is None:
            self._process.terminate()
        elif grace_s:
            self._signal_descendants(psutil.Process.terminate)
        while time.monotonic() < deadline and (self.status is None or self._descendants()):
            time.sleep(0.1)
        self._process.kill()
        self._lifeline.communicate()
        self._signal_descendants(psutil.Process.kill)
        self._process.wait()
        self._reader.join(5)

    def _descendants(self) -> list[psutil.Process]:
        """Found by their environment, since torchrun's ranks have sessions of their own and can outlive it."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def _signal_descendants(self, send: Callable[[psutil.Process], None]) -> None:
        for process in self._descendants():
            with suppress(psutil.Error):
                send(process)
