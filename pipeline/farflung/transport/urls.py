"""From the URLs that people give to the clients that they mean."""

import os
import re
from pathlib import Path

from farflung.schema.errors import UsageError
from farflung.transport.store.interface import Patience, Store


def _given(value: str | os.PathLike[str] | None, variable: str) -> str:
    return (os.fspath(value) if value else os.environ.get(variable, "")).strip()


def redis_url(url: str | None) -> str | None:
    return _given(url, "FARFLUNG_REDIS") or None


def _store_in_file() -> str:
    if not (path := os.environ.get("FARFLUNG_STORE_FILE", "").strip()):
        return ""
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise UsageError(f"cannot read {path}, which FARFLUNG_STORE_FILE names: {error.strerror}") from None


def store_url(url: str | os.PathLike[str] | None) -> str | None:
    return _given(url, "FARFLUNG_STORE") or _store_in_file() or None


def _locate(url: str | os.PathLike[str] | None) -> Path | tuple[str, str, str]:
    """A directory, or a scheme, a bucket and a prefix."""
    if not (location := store_url(url)):
        raise UsageError(
            "no store is given; set FARFLUNG_STORE (or --store, or store=) to s3://bucket/prefix or a directory"
        )
    scheme, separator, rest = location.partition("://")
    if not separator or scheme.lower() == "file":
        return Path(rest if separator else location)
    bucket, *folders = rest.split("/")
    if re.search(r":.*@|\?", rest) or not re.fullmatch(r"[\w.-]+", bucket):
        raise UsageError(
            f"the store must be written {scheme}://bucket/prefix; credentials and the endpoint go in the environment"
        )
    if scheme.lower() not in ("s3", "gs", "az"):
        raise UsageError(f"a store cannot be a {scheme}:// URL; give s3://bucket/prefix, gs://, az:// or a directory")
    return scheme.lower(), bucket, "/".join(filter(None, folders))


def store_address(url: str) -> str:
    """The same for every way of writing one store. It contacts nothing."""
    place = _locate(url)
    return str(place.expanduser().resolve()) if isinstance(place, Path) else "{}://{}/{}".format(*place).rstrip("/")


def open_store(url: str | os.PathLike[str] | None, patience: Patience | None = None) -> Store:
    place, patience = _locate(url), patience or Patience()
    if isinstance(place, Path):
        from farflung.transport.store.directory import DirectoryStore

        return DirectoryStore(place, patience)
    scheme, bucket, prefix = place
    if scheme == "s3":
        from farflung.transport.store.s3 import S3Store

        return S3Store(bucket, prefix, patience)
    if scheme == "az":
        try:
            from farflung.transport.store.azure import AzureStore
        except ImportError:
            raise UsageError("an az:// store needs Azure's client; install Farflung with its [azure] extra") from None
        return AzureStore(bucket, prefix, patience)
    try:
        from farflung.transport.store.gcs import GCSStore
    except ImportError:
        raise UsageError("a gs:// store needs Google's client; install Farflung with its [gcs] extra") from None
    return GCSStore(bucket, prefix, patience)
