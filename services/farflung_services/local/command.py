"""A user's command as a learner. Its streams are ours, so that it behaves as it does when it is started by hand."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from farflung.integrations import auto
from farflung.schema.errors import UsageError

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


def _dying_with_us() -> Callable[[], object] | None:
    """A launcher passes SIGTERM on to its ranks, and a learner leaves on it."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


class Command:
    def __init__(self, words: Sequence[str], env: Mapping[str, str], report: Path, reads_input: bool = True) -> None:
        self._report = report
        try:
            self.process = subprocess.Popen(
                words,
                env=auto.environment(env, report),
                stdin=None if reads_input else subprocess.DEVNULL,
                close_fds=False,  # as a shell would; a launcher may have given the command some
                preexec_fn=_dying_with_us(),
            )
        except OSError as error:
            raise UsageError(f"cannot run {words[0]!r}: {error.strerror}") from None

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
