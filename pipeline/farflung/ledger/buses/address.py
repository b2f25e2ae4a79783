"""Where a run's Redis is. Its synchronizers say so in the bucket, without the password."""

import os
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from farflung.ledger.ledger import Ledger
from farflung.schema import keys
from farflung.schema.errors import CorruptError, NotFoundError
from farflung.schema.messages import RedisAddress
from farflung.schema.wire import pack
from farflung.transport.bus.redis_bus import RedisBus

USER, PASSWORD = "FARFLUNG_REDIS_USER", "FARFLUNG_REDIS_PASSWORD"
ADVERTISED = "FARFLUNG_REDIS_ADVERTISE"
"""The host and port by which the others reach a synchronizer's Redis, if those in its URL will not do."""
_PUBLIC_OPTIONS = ("sentinel", "ssl_ca_data", "ssl_check_hostname", "db")


def public_url(url: str, hosts: str = "", login: str = "") -> str | None:
    """Without secrets, and without anything that names a file."""
    parts = urlsplit(url)
    options = urlencode([(key, value) for key, value in parse_qsl(parts.query) if key in _PUBLIC_OPTIONS])
    place = parts._replace(netloc=login + (hosts or parts.netloc.rpartition("@")[2]), query=options, fragment="")
    return place.geturl() if parts.scheme in ("redis", "rediss") else None


def read_address(ledger: Ledger) -> str | None:
    try:
        record = ledger.read(keys.REDIS_ADDRESS, RedisAddress)
    except CorruptError:  # the next synchronizer to start writes it again
        return None
    return record.url if record else None


def found_url(ledger: Ledger) -> str | None:
    """The bucket's address, with this process's own user and password."""
    user, password = (quote(os.environ.get(name, "").strip(), safe="") for name in (USER, PASSWORD))
    return public_url(read_address(ledger) or "", login=f"{user}:{password}@" * bool(password))


class RedisLocator:
    """`url` overrides what the bucket says."""

    def __init__(self, ledger: Ledger, url: str | None, timeout_s: float) -> None:
        self._ledger, self._given, self._timeout_s = ledger, url, timeout_s
        self._found = (url, self._bus(url)) if url else None

    def _bus(self, url: str) -> RedisBus:
        return RedisBus(url, lambda: self._ledger.fence.namespace, self._timeout_s)

    def find(self) -> RedisBus:
        url = self._given or found_url(self._ledger)
        if not url:
            raise NotFoundError("no Redis is given, and no synchronizer has named one; set FARFLUNG_REDIS or --redis")
        if self._found is None or self._found[0] != url:
            self._found = url, self._bus(url)
        return self._found[1]

    def publish(self) -> None:
        given = self._given or ""
        if authority := dict(parse_qsl(urlsplit(given).query)).get("ssl_ca_certs"):
            given += "&" + urlencode({"ssl_ca_data": _certificates(Path(authority))})
        url = public_url(given, os.environ.get(ADVERTISED, "").strip())
        if url and url != read_address(self._ledger):
            self._ledger.upload(keys.REDIS_ADDRESS, pack(RedisAddress(url=url)))


def _certificates(file: Path) -> str:
    """The file may hold a key too."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    return b"".join(
        one.public_bytes(Encoding.PEM) for one in x509.load_pem_x509_certificates(file.read_bytes())
    ).decode()
