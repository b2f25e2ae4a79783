"""Who may read and who may change, decided before a request is routed or its body read."""

import ipaddress
import os
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from farflung.schema.errors import UsageError

MAX_BODY_BYTES = 64 << 10
_OPEN_PATHS = re.compile(r"/(docs|openapi\.json|healthz|readyz|assets/(uplot/)?[\w.-]+)?")
_REPLY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

Role = Literal["admin", "viewer"]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _configured(variable: str) -> str | None:
    token = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError(f"{variable} cannot be sent in a header; use ASCII letters, digits and punctuation alone")
    return token or None


@dataclass(frozen=True)
class AccessTokens:
    admin: str = field(repr=False)
    viewer: str | None = field(default=None, repr=False)
    generated: bool = False

    @classmethod
    def from_environment(cls, host: str) -> "AccessTokens":
        admin, viewer = _configured("FARFLUNG_ADMIN_TOKEN"), _configured("FARFLUNG_VIEWER_TOKEN")
        if admin is None and not _is_loopback(host):
            raise UsageError(
                f"refusing to serve on {host!r} without a token; set FARFLUNG_ADMIN_TOKEN to a long random secret, "
                "or leave --host at 127.0.0.1"
            )
        if admin and admin == viewer:
            raise UsageError("FARFLUNG_VIEWER_TOKEN equals FARFLUNG_ADMIN_TOKEN; give viewers a token of their own")
        return cls(admin or secrets.token_hex(16), viewer, generated=admin is None)

    def kept_in(self, file: Path) -> "AccessTokens":
        """A generated token lasts from one start to the next, in a file that only this user can read."""
        if not self.generated:
            return self
        with suppress(OSError, UnicodeError):
            found, token = file.lstat(), file.read_text().strip()
            if found.st_uid == os.getuid() and not found.st_mode & 0o077 and re.fullmatch("[0-9a-f]{32}", token):
                return replace(self, admin=token)
        with suppress(OSError):  # the token then lasts as long as this process
            file.unlink(missing_ok=True)
            with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as kept:
                kept.write(self.admin)
        return self

    def role(self, authorization: str) -> Role | None:
        scheme, _, offered = authorization.partition(" ")
        is_admin, is_viewer = (
            token is not None and secrets.compare_digest(offered.strip().encode(), token.encode())
            for token in (self.admin, self.viewer)
        )
        if scheme.lower() != "bearer":
            return None
        return "admin" if is_admin else "viewer" if is_viewer else None

    def address(self, url: str) -> str:
        """The dashboard's. A browser never sends what follows the '#', and a configured token is never printed."""
        return f"{url}/#token={self.admin}" if self.generated else f"{url}/"


class Gate:
    """Every path needs a token unless it is listed as open, so a new route is closed by default."""

    def __init__(self, app: ASGIApp, tokens: AccessTokens) -> None:
        self._app, self._tokens = app, tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_REPLY_HEADERS)
            await send(message)

        if refusal := self._refusal(scope):
            return await refusal(scope, receive, send_with_headers)
        body = b""
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > MAX_BODY_BYTES:  # a chunked request declares no length
                return await _too_large()(scope, receive, send_with_headers)
            if not message.get("more_body"):
                break
        else:
            return None  # the client has gone
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send_with_headers)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if not _OPEN_PATHS.fullmatch(scope["path"]):
            role = self._tokens.role(headers.get("authorization", ""))
            if role is None:
                detail = "a valid token is needed; send the header 'Authorization: Bearer TOKEN'"
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
            if role == "viewer" and scope["method"] not in ("GET", "HEAD"):
                return JSONResponse({"detail": "the viewer token cannot change the run; use the admin token"}, 403)
        length = headers.get("content-length", "")
        return _too_large() if length.isdecimal() and int(length) > MAX_BODY_BYTES else None


def _too_large() -> JSONResponse:
    return JSONResponse({"detail": f"the body is too large; send at most {MAX_BODY_BYTES:,} bytes"}, 413)
