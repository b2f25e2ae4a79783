"""Hearing of SIGTERM at once. Python runs a handler only when the main thread is back from whatever it has called."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress


class Listener:
    """Calls `heard` on a thread of its own. Make it on the main thread, which must have a handler for SIGTERM."""

    def __init__(self, heard: Callable[[], None]) -> None:
        reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._pid = os.getpid()
        threading.Thread(target=_listen, args=(reader, heard), name="farflung-signals", daemon=True).start()
        if (other := signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)  # a process has only one, and an event loop needs it more

    def tell(self) -> None:
        """For the handler to call, in case the signal did not come this way."""
        with suppress(OSError):
            self._writer.send(bytes([signal.SIGTERM]))

    def close(self) -> None:
        """On the main thread."""
        if (other := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(other)
        if os.getpid() == self._pid:
            self._writer.shutdown(socket.SHUT_WR)
        self._writer.close()


def _listen(reader: socket.socket, heard: Callable[[], None]) -> None:
    with reader:
        while numbers := reader.recv(64):
            if signal.SIGTERM in numbers:
                heard()
