"""A store in an S3-compatible bucket."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

from botocore import exceptions as boto
from urllib3.exceptions import HTTPError

from farflung.schema.errors import AccessError, FarflungError, NotFoundError, UnavailableError, UsageError
from farflung.transport.redaction import redact
from farflung.transport.store.interface import PART_BYTES, Entry, MissingError, Patience, Stamp, Store, check_size
from farflung.transport.store.retention import Retention, s3_retention
from farflung.transport.store.s3_client import Clients
from farflung.transport.store.windows import STEP_BYTES, SharedFile
from farflung.transport.tls import certificate_fault

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef, MultipartUploadTypeDef

MAX_PARTS = 10_000
_PAGE = 1000
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"}
_PASSING = {"RequestTimeout", "IncompleteBody", "BadDigest", "NoSuchUpload", "PreconditionFailed"}


class S3Store(Store):
    def __init__(self, bucket: str, prefix: str, patience: Patience) -> None:
        super().__init__(f"s3://{bucket}/{prefix}".rstrip("/"), patience)
        self._bucket, self._prefix = bucket, f"{prefix}/" if prefix else ""
        self._clients = Clients(patience)
        self.endpoint = redact(self._s3.meta.endpoint_url)

    @property
    def _s3(self) -> "S3Client":
        return self._clients.current

    @contextmanager
    def _translated(self, key: str = "") -> Iterator[None]:
        where = f"{self.url} at {self.endpoint}"
        self._clients.refresh()
        client = self._s3
        try:
            yield
        except boto.ClientError as error:
            # The reply to a HEAD has no code that would tell expired credentials from a missing permission.
            if _status(error)[0] in (400, 401, 403) and self._clients.replaced(client):
                raise UnavailableError(f"the credentials for {where} have just been replaced; try again") from None
            raise self._refusal(*_status(error), key, where) from None
        except (boto.NoCredentialsError, boto.PartialCredentialsError):
            raise AccessError(
                f"no credentials for {where}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or FARFLUNG_S3_PROFILE"
            ) from None
        except boto.ParamValidationError:
            raise UsageError(f"{self.url} is not a valid bucket and prefix; write s3://bucket/prefix") from None
        except (boto.BotoCoreError, HTTPError, ConnectionError, TimeoutError) as error:
            if "Invalid header value" in str(error):
                raise AccessError(
                    f"the credentials for {where} hold a line break; remove it from AWS_ACCESS_KEY_ID and "
                    "AWS_SESSION_TOKEN"
                ) from None
            if isinstance(error, boto.SSLError) and (refusal := _tls_refusal(str(error), where)):
                raise refusal from None
            raise UnavailableError(
                f"cannot reach the store {where} ({type(error).__name__}); "
                "check the network, and FARFLUNG_S3_ENDPOINT or AWS_ENDPOINT_URL"
            ) from None

    def _refusal(self, status: int, code: str, key: str, where: str) -> FarflungError:
        if code == "NoSuchBucket":
            return NotFoundError(f"the bucket {self._bucket!r} does not exist at {self.endpoint}; create it first")
        if status == 404 and code != "NoSuchUpload":
            return MissingError(key)
        if code == "ExpiredToken":
            return UnavailableError(
                f"the credentials for {where} have expired; use a role, a credential_process or a credentials file, "
                "since those in AWS_* variables cannot be renewed"
            )
        if code in _BAD_CREDENTIALS:
            return AccessError(
                f"the credentials for {where} are wrong ({code}); check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        if status >= 500 or status in (408, 409, 429) or code in _PASSING:
            return UnavailableError(f"the store {where} answered {status} {code}; try again when it has recovered")
        return AccessError(
            f"{where} refused a request for {key or 'the run'} ({status} {code}); "
            "check the credentials, their permissions and the region"
        )

    def _at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _download(self, key: str, file: IO[bytes], limit: int) -> None:
        shared = SharedFile(file)
        # Asking for the first part also tells the size, so a small object takes one round trip.
        with self._translated(key):
            try:
                first = self._s3.get_object(**self._at(key), Range=f"bytes=0-{PART_BYTES - 1}")
            except boto.ClientError as error:
                if _status(error)[0] == 416:
                    return  # an empty object has no first byte
                raise
            with first["Body"]:
                size = int(first.get("ContentRange", "").rpartition("/")[2] or first["ContentLength"])
                check_size(key, size, limit)
                check_size(key, first["ContentLength"], limit)
                shared.reserve(size)
                received = shared.write(0, first["Body"].iter_chunks(STEP_BYTES))

        def part(start: int) -> None:
            with self._translated(key):
                span = f"bytes={start}-{start + PART_BYTES - 1}"
                body = self._s3.get_object(**self._at(key), Range=span, IfMatch=first["ETag"])["Body"]
                with body:
                    shared.write(start, body.iter_chunks(STEP_BYTES))

        self._in_parallel(part, range(received, size, PART_BYTES))

    def _upload(self, key: str, file: IO[bytes], size: int) -> None:
        shared = SharedFile(file)
        if size <= 2 * PART_BYTES:
            with self._translated(key):
                self._s3.put_object(**self._at(key), Body=shared.body(0, size))
            return
        part_bytes = max(PART_BYTES, -(-size // MAX_PARTS))
        with self._translated(key):
            upload = self._at(key)
            upload["UploadId"] = self._s3.create_multipart_upload(**upload)["UploadId"]
        done: list[CompletedPartTypeDef] = []

        def part(start: int) -> None:
            number, body = start // part_bytes + 1, shared.body(start, min(part_bytes, size - start))
            with self._translated(key):
                etag = self._s3.upload_part(**upload, PartNumber=number, Body=body)["ETag"]
            done.append({"PartNumber": number, "ETag": etag})

        try:
            self._in_parallel(part, range(0, size, part_bytes))
            with self._translated(key):
                parts = sorted(done, key=lambda entry: entry["PartNumber"])
                self._s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
        except FarflungError:
            with suppress(FarflungError), self._translated(key):
                self._s3.abort_multipart_upload(**upload)
            raise

    def _create(self, key: str, data: bytes) -> bool:
        with self._translated(key):
            try:
                self._s3.put_object(**self._at(key), Body=data, IfNoneMatch="*")
            except boto.ClientError as error:
                if _status(error)[0] == 501:
                    raise NotImplementedError("the store refuses If-None-Match") from error
                if _status(error)[0] != 412:
                    raise
                return False
        return True

    def _exists(self, key: str) -> bool:
        try:
            with self._translated(key):
                self._s3.head_object(**self._at(key))
        except MissingError:
            return False
        return True

    def _stamp(self, key: str) -> Stamp:
        with self._translated(key):
            head = self._s3.head_object(**self._at(key))
        # The time is in whole seconds, and replication keeps it, so the content and the place count too.
        return Stamp(head["LastModified"].timestamp(), f"{self.url} {head['ETag']}")

    def _entries(self, prefix: str) -> list[Entry]:
        with self._translated(prefix):
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + prefix
            )
            return [
                Entry(item["Key"].removeprefix(self._prefix), item["Size"], item["LastModified"].timestamp())
                for page in pages
                for item in page.get("Contents", ())
            ]

    def _folders(self) -> set[str]:
        with self._translated():
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix, Delimiter="/"
            )
            return {item["Prefix"][len(self._prefix) : -1] for page in pages for item in page.get("CommonPrefixes", ())}

    def _delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _PAGE):
            page = keys[start : start + _PAGE]
            with self._translated(page[0]):
                with suppress(boto.ClientError):  # some stores refuse batches; single deletes then tell the cause
                    batch: Any = {"Objects": [{"Key": self._prefix + key} for key in page], "Quiet": True}
                    if len(page) > 1 and not self._s3.delete_objects(Bucket=self._bucket, Delete=batch).get("Errors"):
                        continue
                for key in page:
                    self._s3.delete_object(**self._at(key))

    def _sweep(self, before: float) -> None:
        with self._translated():
            uploads = self._open_uploads(self._prefix)
            if not uploads and self._prefix:
                # MinIO lists none for a folder. Credentials that are confined to the run cannot ask for more.
                with suppress(boto.ClientError):
                    uploads = self._open_uploads("")
            for item in uploads:
                if item["Key"].startswith(self._prefix) and item["Initiated"].timestamp() < before:
                    self._s3.abort_multipart_upload(Bucket=self._bucket, Key=item["Key"], UploadId=item["UploadId"])

    def _retention(self) -> list[Retention]:
        with self._translated("the bucket's settings"):
            try:
                if self._s3.get_bucket_versioning(Bucket=self._bucket).get("Status") != "Enabled":
                    return []
            except boto.ClientError as error:
                if _status(error)[0] != 501:
                    raise
                return []  # the store has no versioning
            try:
                rules = self._s3.get_bucket_lifecycle_configuration(Bucket=self._bucket).get("Rules", [])
            except boto.ClientError as error:
                if _status(error)[0] not in (404, 501):
                    raise
                rules = []
        return s3_retention(rules, self._prefix)

    def _open_uploads(self, prefix: str) -> "list[MultipartUploadTypeDef]":
        pages = self._s3.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket, Prefix=prefix)
        return [item for page in pages for item in page.get("Uploads", ())]


def _tls_refusal(message: str, where: str) -> AccessError | None:
    """None for a connection that merely broke."""
    if fault := certificate_fault(message):
        remedy = fault.remedy or "point AWS_CA_BUNDLE at its authority's certificate"
        return AccessError(f"the TLS certificate of {where} {fault.cause}; {remedy}")
    if "No such file" in message or "NO_CERTIFICATE" in message:
        return AccessError(f"cannot read the authority for {where}; point AWS_CA_BUNDLE at a PEM file")
    if "WRONG_VERSION_NUMBER" in message:
        return AccessError(f"{where} does not speak TLS; turn it on there, or start the endpoint with http://")
    return None


def _status(error: boto.ClientError) -> tuple[int, str]:
    response = error.response
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")
