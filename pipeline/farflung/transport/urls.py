"""From the URLs that people give to the clients that they mean."""

import os
import re
from pathlib import Path

from farflung.core.errors import UsageError
from farflung.transport.store import Patience, Store


def redact(url: str) -> str:
    """A URL without its credentials and query. It goes by the last '@', since passwords often are not escaped."""
    scheme, separator, rest = url.partition("://")
    if not separator or not re.fullmatch(r"[\w+.-]+", scheme):
        scheme, separator, rest = "", "", url
    before, _, host = rest.rpartition("@")
    if re.search(r"[?&]\w*password=", before):
        return f"{scheme}{separator}(hidden)"  # that '@' may be inside a password in the query
    return scheme + separator + re.split(r"[?#]", host)[0]


def _given(value: str | os.PathLike[str] | None, variable: str) -> str:
    return (os.fspath(value) if value else os.environ.get(variable, "")).strip()


def redis_url(url: str | None) -> str | None:
    return _given(url, "FARFLUNG_REDIS") or None


def require_redis_url(url: str | None) -> str:
    if found := redis_url(url):
        return found
    raise UsageError("no Redis is given; set FARFLUNG_REDIS (or --redis, or redis=) to redis://host:6379")


def open_store(url: str | os.PathLike[str] | None, patience: Patience | None = None) -> Store:
    location, patience = _given(url, "FARFLUNG_STORE"), patience or Patience()
    if not location:
        raise UsageError(
            "no store is given; set FARFLUNG_STORE (or --store, or store=) to s3://bucket/prefix or a directory"
        )
    scheme, separator, rest = location.partition("://")
    if not separator or scheme.lower() == "file":
        from farflung.transport.directory import DirectoryStore

        return DirectoryStore(Path(rest if separator else location), patience)
    bucket, *folders = rest.split("/")
    if re.search(r":.*@|\?", rest) or not re.fullmatch(r"[\w.-]+", bucket):
        raise UsageError(
            f"the store must be written {scheme}://bucket/prefix; credentials and the endpoint go in the environment"
        )
    prefix = "/".join(filter(None, folders))
    if scheme.lower() == "s3":
        from farflung.transport.s3 import S3Store

        return S3Store(bucket, prefix, patience)
    if scheme.lower() == "gs":
        try:
            from farflung.transport.gcs import GCSStore
        except ImportError:
            raise UsageError("a gs:// store needs Google's client; install Farflung with its [gcs] extra") from None

        return GCSStore(bucket, prefix, patience)
    raise UsageError(f"a store cannot be a {scheme}:// URL; give s3://bucket/prefix, gs://bucket/prefix or a directory")
