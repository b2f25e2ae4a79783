"""A store in Google Cloud Storage, through Google's own client: its S3 gateway ignores the create-only header."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import requests
from google.api_core import exceptions as api
from google.auth import exceptions as auth
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from urllib3.exceptions import HTTPError

from farflung.schema.errors import AccessError, FarflungError, NotFoundError, UnavailableError
from farflung.transport.redaction import redact
from farflung.transport.store.interface import (
    PART_BYTES,
    Entry,
    MissingError,
    Patience,
    Stamp,
    Store,
    check_size,
)
from farflung.transport.store.retention import Retention, gcs_retention
from farflung.transport.store.slow_links import allow_slow_session

_SIGN_IN = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"


class GCSStore(Store):
    def __init__(self, bucket: str, prefix: str, patience: Patience) -> None:
        super().__init__(f"gs://{bucket}/{prefix}".rstrip("/"), patience)
        self._prefix = f"{prefix}/" if prefix else ""
        self._once: dict[str, Any] = {"timeout": (patience.connect_s, patience.read_s), "retry": None}
        with self._translated():
            client = Client(project=None)
        allow_slow_session(client._http, patience.read_s)
        self.endpoint = redact(client.api_endpoint)
        self._bucket = client.bucket(bucket)

    @contextmanager
    def _translated(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except api.GoogleAPICallError as error:
            raise self._refusal(int(error.code or 500), str(error), key) from None
        except auth.DefaultCredentialsError:
            raise AccessError(f"no usable credentials for {self.url}; {_SIGN_IN}") from None
        except auth.RefreshError as error:
            kind = UnavailableError if error.retryable else AccessError
            raise kind(f"cannot renew the credentials for {self.url}; {_SIGN_IN}") from None
        except (auth.GoogleAuthError, requests.RequestException, HTTPError, DataCorruption, InvalidResponse) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise AccessError(
                    f"the TLS certificate of {self.url} is not trusted; point REQUESTS_CA_BUNDLE at its authority's"
                ) from None
            raise self._unreachable(error) from None
        except (ConnectionError, TimeoutError) as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> UnavailableError:
        return UnavailableError(f"cannot reach the store {self.url} ({type(error).__name__}); check the network")

    def _refusal(self, status: int, message: str, key: str) -> FarflungError:
        if status == 404 and (not key or "bucket does not exist" in message):
            return NotFoundError(f"the bucket {self._bucket.name!r} does not exist; create it first")
        if status == 404:
            return MissingError(key)
        if status >= 500 or status in (408, 409, 410, 412, 429):
            return UnavailableError(f"the store {self.url} answered {status}; try again when it has recovered")
        return AccessError(
            f"{self.url} refused a request for {key or 'the run'} ({status}); check the credentials and their roles"
        )

    def _blob(self, key: str) -> Any:
        return self._bucket.blob(self._prefix + key)

    def _range(self, key: str, start: int, length: int, generation: int | None = None) -> bytes:
        with self._translated(key):
            try:
                data: bytes = self._blob(key).download_as_bytes(
                    start=start,
                    end=start + length - 1,
                    raw_download=True,  # so that nothing is decompressed past its limit
                    if_generation_match=generation,
                    checksum=None,  # there is none for a range, and every payload has a hash of its own
                    **self._once,
                )
            except api.RequestRangeNotSatisfiable:
                return b""  # an empty object has no first byte
        return data

    def _download(self, key: str, file: IO[bytes], limit: int) -> None:
        # One byte more than may come shows whether that was all, so a small object takes one round trip.
        most = min(limit, PART_BYTES)
        first = self._range(key, 0, most + 1)
        if len(first) <= most:
            file.write(first)
            return
        blob = self._blob(key)
        with self._translated(key):
            blob.reload(**self._once)
        check_size(key, blob.size, limit)
        writing = threading.Lock()

        def part(start: int) -> None:
            data = self._range(key, start, PART_BYTES, blob.generation)
            with writing:
                file.seek(start)
                file.write(data)

        self._in_parallel(part, range(0, blob.size, PART_BYTES))  # the first may have been of an older generation

    def _upload(self, key: str, file: IO[bytes], size: int) -> None:
        blob = self._blob(key)
        blob.chunk_size = 4 * PART_BYTES
        with self._translated(key):
            blob.upload_from_file(file, size=size, **self._once)

    def _create(self, key: str, data: bytes) -> bool:
        with self._translated(key):
            try:
                # No checksum here: on a mismatch the client would delete the object, and a record never is.
                self._blob(key).upload_from_string(
                    data, "application/octet-stream", if_generation_match=0, checksum=None, **self._once
                )
            except api.PreconditionFailed:
                return False
            except api.Forbidden as error:
                if "storage.objects.delete" not in str(error):  # which only replacing an object needs
                    raise
                return False
        return True

    def _exists(self, key: str) -> bool:
        with self._translated(key):
            return bool(self._blob(key).exists(**self._once))

    def _stamp(self, key: str) -> Stamp:
        blob = self._blob(key)
        with self._translated(key):
            blob.reload(**self._once)
        return Stamp(blob.time_created.timestamp(), f"{self.url} {blob.generation}")

    def _entries(self, prefix: str) -> list[Entry]:
        with self._translated():
            return [
                Entry(blob.name.removeprefix(self._prefix), blob.size or 0, blob.updated.timestamp())
                for blob in self._bucket.list_blobs(prefix=self._prefix + prefix, **self._once)
            ]

    def _folders(self) -> set[str]:
        with self._translated():
            pages = self._bucket.list_blobs(prefix=self._prefix, delimiter="/", **self._once).pages
            return {prefix[len(self._prefix) : -1] for page in pages for prefix in page.prefixes}

    def _delete(self, keys: Sequence[str]) -> None:
        def one(index: int) -> None:
            with suppress(MissingError), self._translated(keys[index]):
                self._blob(keys[index]).delete(**self._once)

        self._in_parallel(one, range(len(keys)))

    def _retention(self) -> list[Retention]:
        bucket = self._bucket.client.bucket(self._bucket.name)
        with self._translated():
            bucket.reload(**self._once)
        return gcs_retention(bucket._properties, self._prefix)

    def _sweep(self, before: float) -> None:
        """The service discards an unfinished upload by itself, after a week."""
