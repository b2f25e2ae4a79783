"""Serving an application over HTTP, in the foreground or beside other work."""

import socket
import threading
from pathlib import Path
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from farflung.schema.errors import UnavailableError, UsageError

_DRAIN_S = 3


class Server:
    """Listens from the moment it is made, so that a taken port is an error here and `url` is good at once."""

    def __init__(self, app: ASGIApp, host: str, port: int, tls: tuple[Path, Path] | None = None) -> None:
        """`tls` holds the files of a certificate and of its key."""
        self._socket = _listen(host, port)
        self.url = f"http{'s' * bool(tls)}://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        # No access log: a client can put a token in a URL.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=_DRAIN_S
        )
        if tls:
            config.ssl_certfile, config.ssl_keyfile = map(str, tls)
            try:
                config.load()
            except OSError as error:
                self._socket.close()
                raise UsageError(f"cannot use {tls[0]} and {tls[1]} for TLS: {error}; give PEM files") from None
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self.run, name="farflung-http", daemon=True)

    def run(self) -> None:
        """In the main thread, this serves until SIGINT or SIGTERM."""
        with self._socket:
            self._server.run([self._socket])

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join(_DRAIN_S + 1)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise UnavailableError(f"cannot listen on {host}:{port}: {cause}; choose another address or port") from None
    # Connections inherit this. Without it a reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
