"""Azure Blob Storage, through its own client."""

import io
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from azure.core import MatchConditions
from azure.core import exceptions as azure
from azure.storage.blob import BlobPrefix, ContainerClient

from farflung.schema.errors import AccessError, FarflungError, NotFoundError, UnavailableError, UsageError
from farflung.transport.redaction import redact
from farflung.transport.store.interface import PART_BYTES, Entry, MissingError, Patience, Stamp, Store, check_size
from farflung.transport.store.slow_links import allow_slow_session

CONNECTION, ACCOUNT, SAS = "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_SAS_TOKEN"


def _client(container: str, patience: Patience) -> ContainerClient:
    import requests

    options: dict[str, Any] = {"connection_timeout": patience.connect_s, "read_timeout": patience.read_s}
    options |= {"retry_total": 0, "max_single_get_size": PART_BYTES + 1}
    options["session"] = allow_slow_session(requests.Session(), patience.read_s)
    connection, account, credential = (os.environ.get(name, "").strip() for name in (CONNECTION, ACCOUNT, SAS))
    if connection:
        try:
            return ContainerClient.from_connection_string(connection, container, **options)
        except (ValueError, KeyError):
            raise UsageError(f"{CONNECTION} is not a connection string; copy the storage account's") from None
    if not account.isalnum():
        raise UsageError(f"an az:// store needs the storage account's name in {ACCOUNT}, or {CONNECTION}")
    from azure.identity import DefaultAzureCredential

    url = f"https://{account}.blob.core.windows.net"
    return ContainerClient(url, container, credential or DefaultAzureCredential(), **options)


class AzureStore(Store):
    def __init__(self, container: str, prefix: str, patience: Patience) -> None:
        super().__init__(f"az://{container}/{prefix}".rstrip("/"), patience)
        self._prefix, self._container = f"{prefix}/" if prefix else "", _client(container, patience)
        self.endpoint = redact(self._container.url).removesuffix(f"/{container}")

    @contextmanager
    def _translated(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except azure.ClientAuthenticationError as error:
            raise self._refusal(error.status_code or 403, "", key) from None
        except azure.HttpResponseError as error:
            raise self._refusal(error.status_code or 500, str(getattr(error, "error_code", "")), key) from None
        except (azure.AzureError, ConnectionError, TimeoutError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "point REQUESTS_CA_BUNDLE at its authority's"
                raise AccessError(f"the TLS certificate of {self.url} is not trusted; {remedy}") from None
            cause = type(error).__name__
            raise UnavailableError(f"cannot reach the store {self.url} ({cause}); check the network") from None

    def _refusal(self, status: int, code: str, key: str) -> FarflungError:
        if status == 404 and (not key or "container" in code.lower()):
            return NotFoundError(f"the container {self._container.container_name!r} does not exist; create it first")
        if status == 404:
            return MissingError(key)
        if status >= 500 or status < 400 or status in (408, 409, 412, 429) or "block" in code.lower():
            return UnavailableError(f"the store {self.url} answered {status}; try again when it has recovered")
        return AccessError(f"{self.url} refused a request for {key or 'the run'} ({status}); check the credentials")

    def _blob(self, key: str) -> Any:
        return self._container.get_blob_client(self._prefix + key)

    def _download(self, key: str, file: IO[bytes], limit: int) -> None:
        most = min(limit, PART_BYTES)
        with self._translated(key):
            try:
                first = self._blob(key).download_blob(0, most + 1)
            except azure.HttpResponseError as error:
                if error.status_code == 416:  # it is empty
                    return
                raise
            data, size = first.readall(), int(first.properties.content_range.rpartition("/")[2])
        check_size(key, size, limit)
        file.write(data)
        same, writing = (
            {"etag": first.properties.etag, "match_condition": MatchConditions.IfNotModified},
            threading.Lock(),
        )

        def part(start: int) -> None:
            with self._translated(key):
                data = self._blob(key).download_blob(start, min(PART_BYTES, size - start), **same).readall()
            with writing:
                file.seek(start)
                file.write(data)

        self._in_parallel(part, range(len(data), size, PART_BYTES))

    def _upload(self, key: str, file: IO[bytes], size: int) -> None:
        blob, reading, nonce = self._blob(key), threading.Lock(), self._runtime.nonce()
        if size <= PART_BYTES:
            with self._translated(key):
                blob.upload_blob(file.read(), overwrite=True)
            return

        def part(start: int) -> None:
            with reading:
                file.seek(start, io.SEEK_SET)
                data = file.read(PART_BYTES)
            with self._translated(key):
                blob.stage_block(f"{nonce}{start:016d}", data)

        starts = range(0, size, PART_BYTES)
        self._in_parallel(part, starts)
        with self._translated(key):
            blob.commit_block_list([f"{nonce}{start:016d}" for start in starts])

    def _create(self, key: str, data: bytes) -> bool:
        with self._translated(key), suppress(azure.ResourceExistsError, azure.ResourceModifiedError):
            self._blob(key).upload_blob(data, overwrite=False)
            return True
        return False

    def _exists(self, key: str) -> bool:
        with suppress(MissingError):
            return bool(self._stamp(key))
        return False

    def _stamp(self, key: str) -> Stamp:
        with self._translated(key):
            found = self._blob(key).get_blob_properties()
        return Stamp(found.last_modified.timestamp(), f"{self.url} {found.etag}")

    def _entries(self, prefix: str) -> list[Entry]:
        with self._translated():
            blobs = self._container.list_blobs(self._prefix + prefix or None)
            return [
                Entry(one.name.removeprefix(self._prefix), one.size, one.last_modified.timestamp()) for one in blobs
            ]

    def _folders(self) -> set[str]:
        with self._translated():
            found = self._container.walk_blobs(self._prefix or None)
            return {one.name[len(self._prefix) : -1] for one in found if isinstance(one, BlobPrefix)}

    def _delete(self, keys: Sequence[str]) -> None:
        def one(index: int) -> None:
            with suppress(MissingError), self._translated(keys[index]):
                self._blob(keys[index]).delete_blob()

        self._in_parallel(one, range(len(keys)))

    def _sweep(self, before: float) -> None:
        """Azure discards the blocks of a broken upload after a week."""
