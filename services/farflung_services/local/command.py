"""A user's command as a learner. On a terminal its streams are ours, so that it behaves as if started by hand."""

import ctypes
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock, Thread

from farflung.integrations import auto
from farflung.schema.errors import UsageError
from farflung_services.local.exits import report_exit

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1
KEPT_READS, LAST_LINES = 256, 30
PIPE_BYTES = 1 << 16
_writing = Lock()
"""A read takes all that is in the pipe and is written whole, so that the lines of several commands do not mix."""
STRAGGLERS_S = 5.0
"""For the rest of the output. A process that the command has left behind may keep its pipe open."""


def _dying_with_us() -> Callable[[], object] | None:
    """A launcher passes SIGTERM on to its ranks, and a learner leaves on it."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


class Command:
    def __init__(self, words: Sequence[str], env: Mapping[str, str], report: Path, reads_input: bool = True) -> None:
        self._report, self._env = report, env
        self._output: deque[bytes] = deque(maxlen=KEPT_READS)
        is_one_stream = os.path.sameopenfile(1, 2)
        stdout, stderr = (None if os.isatty(descriptor) else subprocess.PIPE for descriptor in (1, 2))
        try:
            self.process = subprocess.Popen(
                words,
                env=auto.environment(env, report),
                stdin=None if reads_input else subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.STDOUT if stderr and is_one_stream else stderr,
                close_fds=False,  # as a shell would; a launcher may have given the command some
                preexec_fn=_dying_with_us(),
            )
        except OSError as error:
            raise UsageError(f"cannot run {words[0]!r}: {error.strerror}") from None
        pipes = enumerate((self.process.stdout, self.process.stderr), 1)
        self._relays = [
            Thread(target=self._relay, args=(pipe.fileno(), ours), daemon=True) for ours, pipe in pipes if pipe
        ]
        for relay in self._relays:
            relay.start()

    def _relay(self, theirs: int, ours: int) -> None:
        while data := os.read(theirs, PIPE_BYTES):
            self._output.append(data)
            with _writing, suppress(OSError):  # a full disk, or a reader that has gone, must not stop the training
                while data:
                    data = data[os.write(ours, data) :]

    def finish(self, was_told: bool) -> int:
        """Waits for its end, and tells the run of a failure."""
        status = self.process.wait()
        for relay in self._relays:
            relay.join(STRAGGLERS_S)
        lines = b"".join(list(self._output)).decode(errors="replace").splitlines()[-LAST_LINES:]
        report_exit(
            self._env["FARFLUNG_STORE"], self._report, self._env.get("FARFLUNG_LEARNER"), status, lines, was_told
        )
        return status

    @property
    def is_joining(self) -> bool:
        return auto.has_reached(self._report, auto.JOINING)

    @property
    def has_joined(self) -> bool:
        return auto.has_reached(self._report, auto.JOINED)


def _terminal_sends_it_too(number: int) -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


@contextmanager
def passing_signals_on(commands: Sequence[Command]) -> Iterator[list[int]]:
    """To all that are in the list by then. Yields the signals that have come."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        for command in () if _terminal_sends_it_too(number) else commands:
            command.process.send_signal(number)

    with ExitStack() as exits:
        for number in PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                exits.callback(signal.signal, number, signal.signal(number, pass_on))
        yield received


def end_as(status: int) -> None:
    """By the same signal, if that is what a negative status says."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        sys.stdout.flush()
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
