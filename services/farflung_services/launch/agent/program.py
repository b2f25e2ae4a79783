"""One start of a program, whose output goes to the job's log."""

import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from farflung.schema.errors import UsageError
from farflung_services.launch.agent.post import Post

LAST_LINES = 15
_MARK = "FARFLUNG_START"


class Program:
    def __init__(self, post: Post, command: Sequence[str], env: Mapping[str, str], label: str = "") -> None:
        self._post, self._label, self._mark = post, label, os.urandom(8).hex()
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._began_at = time.monotonic()
        try:
            self._process = subprocess.Popen(
                command,
                env={"PYTHONUNBUFFERED": "1", **env, _MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise UsageError(f"cannot run {command[0]!r} in {os.getcwd()}: {error.strerror}") from None
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def _relay(self) -> None:
        for line in self._process.stdout or ():
            self.last_lines.append(line := line.rstrip("\n"))
            self._post.say(self._label + line)

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._began_at

    @property
    def status(self) -> int | None:
        return self._process.poll()

    @property
    def ending(self) -> str:
        code = self.status or 0
        return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"

    def _family(self) -> list[psutil.Process]:
        """Found by their environment, since torchrun's ranks have sessions of their own and can outlive it."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def stop(self, grace_s: float) -> None:
        """Returns once nothing of it is left to hold a GPU or a port."""
        until = time.monotonic() + grace_s
        for process in self._family() if self.status is not None else ():
            with suppress(psutil.Error):
                process.terminate()
        self._process.terminate()
        while (self.status is None or self._family()) and time.monotonic() < until:
            time.sleep(0.1)
        self._process.kill()
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self._reader.join(5)
