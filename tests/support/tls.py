"""Servers that speak only TLS, under an authority made for the test."""

from pathlib import Path
from typing import Any

import trustme

from support.servers import HOST, MinioServer, RedisServer


class Authority:
    def __init__(self, folder: Path) -> None:
        self._authority = trustme.CA()
        self.file = folder / "authority.pem"
        self._authority.cert_pem.write_to_path(self.file)

    def issue(self, folder: Path, name: str = HOST, **validity: Any) -> tuple[Path, Path]:
        """A certificate and its key, under the names that MinIO looks for."""
        folder.mkdir(parents=True, exist_ok=True)
        issued, certificate, key = (
            self._authority.issue_cert(name, **validity),
            folder / "public.crt",
            folder / "private.key",
        )
        issued.cert_chain_pems[0].write_to_path(certificate)
        issued.private_key_pem.write_to_path(key)
        return certificate, key

    def redis_options(self, folder: Path, port: int, **issued: Any) -> dict[str, object]:
        certificate, key = self.issue(folder, **issued)
        files = {"tls-cert-file": certificate, "tls-key-file": key, "tls-ca-cert-file": self.file}
        return {"port": 0, "tls-port": port, "tls-auth-clients": "no", "tls-replication": "yes", **files}


class TlsRedis(RedisServer):
    def __init__(self, authority: Authority, *args: str, **issued: Any) -> None:
        super().__init__(*args)
        self._authority, self._issued = authority, issued

    @property
    def url(self) -> str:
        return f"rediss://{self.host}:{self.port}?ssl_ca_certs={self._authority.file}"

    def client(self, **options: Any) -> Any:
        """It checks nothing, so that it also reaches a server whose certificate is wrong on purpose."""
        certificate, key = self._authority.issue(self.directory / "client")
        unchecked = {"ssl_cert_reqs": "none", "ssl_check_hostname": False}
        return super().client(ssl=True, ssl_certfile=certificate, ssl_keyfile=key, **unchecked, **options)

    def _arguments(self) -> list[str]:
        options = self._authority.redis_options(self.directory, self.port, **self._issued)
        return [*super()._arguments(), *(word for key, value in options.items() for word in (f"--{key}", str(value)))]


class TlsMinio(MinioServer):
    def __init__(self, authority: Authority) -> None:
        super().__init__()
        self.authority = str(authority.file)
        authority.issue(self.directory / "certs")

    @property
    def endpoint(self) -> str:
        return f"https://{self.host}:{self.port}"
