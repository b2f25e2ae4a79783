"""Relays on loopback that stand between a client and a test's own server, and misbehave on request."""

import http.client
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal, Self
from urllib.parse import unquote

from support.servers import HOST, MinioServer

Fault = Literal["hang", "reset", "lose reply", "truncate", "corrupt", "ignore condition"] | int
"""A number is an HTTP status to answer with. "hang" and "reset" also keep the request from the server."""

_ERROR_CODES = {403: "AccessDenied", 409: "ConditionalRequestConflict", 501: "NotImplemented", 503: "SlowDown"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict[str, str]
    """With names in lower case."""


@dataclass
class _Rule:
    fault: Fault
    matches: Callable[[Request], bool]
    times: float


class HttpRelay:
    """Records requests to an S3 server, and spoils the chosen ones."""

    def __init__(self, upstream: MinioServer) -> None:
        self.requests: list[Request] = []
        self.delay_s: Callable[[Request], float] = lambda _: 0.0
        self._upstream = upstream
        self._rules: list[_Rule] = []
        self._lock = threading.Lock()
        relay = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self) -> None:
                relay._serve(self)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

            def handle(self) -> None:
                with suppress(OSError):
                    super().handle()

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer((HOST, 0), Handler, bind_and_activate=False)
        self._server.request_queue_size = 128
        self._server.server_bind()
        self._server.server_activate()
        self.endpoint = f"http://{HOST}:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def inject(
        self,
        fault: Fault,
        method: str = "",
        path: str = "",
        times: float = float("inf"),
        when: Callable[[Request], bool] = lambda _: True,
    ) -> None:
        """Spoil the next `times` requests that have this method, and this text in their path or query."""
        with self._lock:
            self._rules.append(_Rule(fault, lambda r: method in ("", r.method) and path in r.path and when(r), times))

    def heal(self) -> None:
        with self._lock:
            self._rules.clear()

    def count(self, method: str = "", path: str = "") -> int:
        return sum(method in ("", request.method) and path in request.path for request in self.requests)

    def _fault(self, request: Request) -> Fault | None:
        with self._lock:
            self.requests.append(request)
            for rule in self._rules:
                if rule.times > 0 and rule.matches(request):
                    rule.times -= 1
                    return rule.fault
        return None

    def _serve(self, client: BaseHTTPRequestHandler) -> None:
        body = client.rfile.read(int(client.headers.get("Content-Length", 0)))
        request = Request(client.command, client.path, {name.lower(): value for name, value in client.headers.items()})
        fault = self._fault(request)
        time.sleep(self.delay_s(request))
        client.close_connection = fault in ("hang", "reset", "lose reply", "truncate")
        if fault == "hang":
            client.rfile.read()  # until the client gives up
        if fault in ("hang", "reset"):
            return
        if isinstance(fault, int):
            reply = f"<Error><Code>{_ERROR_CODES.get(fault, 'InternalError')}</Code></Error>".encode()
            _reply(client, fault, [("Content-Length", str(len(reply)))], reply)
            return
        status, headers, reply = self._forward(request, body)
        if fault == "ignore condition" and status == 412:
            # The signature covers the condition, so it cannot be stripped. Clearing the way has the same effect.
            bucket, _, key = unquote(request.path).lstrip("/").partition("/")
            self._upstream.client().delete_object(Bucket=bucket, Key=key)
            status, headers, reply = self._forward(request, body)
        elif fault == "truncate":
            reply = reply[: len(reply) // 2]
        elif fault == "corrupt" and reply:
            middle = len(reply) // 2
            reply = reply[:middle] + bytes([reply[middle] ^ 0xFF]) + reply[middle + 1 :]
        if fault != "lose reply":
            _reply(client, status, headers, reply)

    def _forward(self, request: Request, body: bytes) -> tuple[int, list[tuple[str, str]], bytes]:
        with closing(http.client.HTTPConnection(HOST, self._upstream.port, timeout=60)) as upstream:
            upstream.request(request.method, request.path, body or None, request.headers)
            response = upstream.getresponse()
            reply = response.read()
        headers = [(k, v) for k, v in response.getheaders() if k.lower() not in ("connection", "transfer-encoding")]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(reply))))
        return response.status, headers, reply


def _reply(client: BaseHTTPRequestHandler, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
    client.send_response_only(status)
    for name, value in headers:
        client.send_header(name, value)
    client.end_headers()
    if client.command != "HEAD":
        client.wfile.write(body)


class TcpRelay:
    """Passes bytes both ways. A direction that is dropped loses them and closes nothing, as a firewall does."""

    upstream_port: int
    """Where new connections lead. Changing it leaves the open ones as they are, as changing a DNS record does."""
    upload_bytes_per_s: float | None = None
    """A limit on each connection's requests. At 0 the relay reads no more of them, so that the sender blocks."""
    uploaded_bytes = 0

    def __init__(self, port: int) -> None:
        self.drop_requests = self.drop_replies = False
        self.upstream_port = port
        self._listener = socket.create_server((HOST, 0))
        self._listener.settimeout(0.05)
        self._sockets: list[socket.socket] = []
        self._closing = False
        self._counting = threading.Lock()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self.port: int = self._listener.getsockname()[1]

    def __enter__(self) -> Self:
        self._acceptor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._acceptor.join()
        for connection in [self._listener, *self._sockets]:
            _shut(connection)
            connection.close()

    def _accept(self) -> None:
        while not self._closing:
            with suppress(OSError):
                client, _ = self._listener.accept()
                try:
                    upstream = socket.create_connection((HOST, self.upstream_port))
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, upstream]
                for way in (
                    (client, upstream, lambda: self.drop_requests, self._throttle),
                    (upstream, client, lambda: self.drop_replies, lambda size: None),
                ):
                    threading.Thread(target=_pump, args=way, daemon=True).start()

    def _throttle(self, size: int) -> None:
        while (rate := self.upload_bytes_per_s) == 0 and not self._closing:
            time.sleep(0.02)
        if rate:
            time.sleep(size / rate)
        with self._counting:
            self.uploaded_bytes += size


def _pump(
    source: socket.socket, target: socket.socket, dropped: Callable[[], bool], wait: Callable[[int], None]
) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            wait(len(data))
            if not dropped():
                target.sendall(data)
    _shut(target)


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
