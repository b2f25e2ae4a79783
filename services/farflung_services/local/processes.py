"""Child processes that never outlive this one."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from farflung.schema.errors import FarflungError

_TAIL_LINES = 12


class Child:
    """One `farflung` command, or the embedded bus, in a process group of its own. It can be killed and started again.

    Secrets go in `environment`, since every user of the machine can read the arguments.
    """

    def __init__(self, name: str, arguments: Sequence[str], environment: Mapping[str, str], logs: Path) -> None:
        self.name, self.log = name, logs / f"{name}.log"
        self._arguments, self._environment = arguments, environment
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.kill()
        self.log.parent.mkdir(parents=True, exist_ok=True)  # someone may have cleared the logs away meanwhile
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                # -P keeps modules in the working directory from shadowing ours.
                [sys.executable, "-P", "-m", "farflung_services.cli.supervised", *self._arguments],
                env=os.environ | dict(self._environment),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def failed(self) -> bool:
        return self._process is not None and bool(self._process.poll())

    def kill(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
            os.killpg(process.pid, signal.SIGKILL)
        with process:  # closes the lifeline, and reaps it
            pass

    @property
    def ending(self) -> str | None:
        """How it ended, unless it is running or we killed it."""
        if self._process is None or (code := self._process.poll()) is None:
            return None
        return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"

    def last_words(self) -> str:
        try:
            tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-_TAIL_LINES:])
        except OSError as error:
            return f"{self.log} cannot be read: {error.strerror}"
        return f"the end of {self.log} is:\n{tail}"

    def check(self) -> None:
        """Raise if it has failed by itself."""
        if self.failed:
            raise FarflungError(f"{self.name} {self.ending}; {self.last_words()}")


@contextmanager
def signals_as_exits() -> Iterator[None]:
    """Let SIGTERM and a closed terminal unwind the stack, as Ctrl-C does."""
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # nohup
            restore.callback(signal.signal, number, signal.signal(number, lambda caught, _: sys.exit(128 + caught)))
        yield
