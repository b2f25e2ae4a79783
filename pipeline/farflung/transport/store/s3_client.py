"""A boto3 client whose credentials outlast a run of any length."""

import os
import threading
from typing import TYPE_CHECKING, Any, cast

import boto3
import botocore.session
from botocore import exceptions as boto
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from botocore.handlers import add_expect_header

from farflung.schema.errors import AccessError, UnavailableError, UsageError
from farflung.transport.store.interface import POOLED_CONNECTIONS, Patience
from farflung.transport.store.slow_links import allow_slow_uploads

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_FILES = ("shared-credentials-file", "config-file")


class Clients:
    """boto3 renews roles, web identities and `credential_process` by itself, but reads a credentials file once."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._config = Config(
            connect_timeout=patience.connect_s,
            read_timeout=patience.read_s,
            retries={"total_max_attempts": 1},  # ours also cover a 409, and a body that breaks off
            max_pool_connections=POOLED_CONNECTIONS,
            tcp_keepalive=True,
            # The default sends chunked trailers over HTTPS, which several stores refuse.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self._endpoint = os.environ.get("FARFLUNG_S3_ENDPOINT") or None
        self._renewing = threading.Lock()
        try:
            self._core = botocore.session.Session()
            self._session = boto3.Session(
                botocore_session=self._core, profile_name=os.environ.get("FARFLUNG_S3_PROFILE") or None
            )
            self._credentials = self._session.get_credentials()
        except (boto.BotoCoreError, OSError, ValueError) as error:
            cause = error if isinstance(error, boto.BotoCoreError) else "the credential_process gave no credentials"
            raise AccessError(f"{_one_line(cause)}; check FARFLUNG_S3_PROFILE and the AWS_* variables") from None
        try:
            self.current = self._client()
        except boto.InvalidRegionError:
            raise UsageError("the S3 region is not valid; set AWS_DEFAULT_REGION like us-east-1") from None
        except ValueError:
            raise UsageError(
                "the S3 endpoint is not a URL; set FARFLUNG_S3_ENDPOINT or AWS_ENDPOINT_URL like http://host:9000"
            ) from None
        except boto.BotoCoreError as error:
            raise AccessError(f"{error}; check FARFLUNG_S3_PROFILE and the AWS_* variables") from None

    def _client(self, keys: ReadOnlyCredentials | None = None) -> "S3Client":
        client = self._session.client(
            "s3",
            endpoint_url=self._endpoint,
            config=self._config,
            aws_access_key_id=keys.access_key if keys else None,
            aws_secret_access_key=keys.secret_key if keys else None,
            aws_session_token=keys.token if keys else None,
        )
        client.meta.events.unregister("before-call.s3", add_expect_header)  # it costs every write a round trip
        # botocore has no option for how a body is sent, so this reaches for its pools, direct and through a proxy.
        http, stall_s = cast(Any, client)._endpoint.http_session, self._patience.read_s
        http._pool_classes_by_scheme = allow_slow_uploads(http._manager, stall_s).pool_classes_by_scheme
        return client

    def refresh(self) -> None:
        """Renew credentials that are about to expire. Inside a request, a failure would look like the store's."""
        try:
            if self._credentials:
                self._credentials.get_frozen_credentials()
        except Exception as error:  # each kind of provider fails in its own way
            cause = error.response.get("Error", {}).get("Code") if isinstance(error, boto.ClientError) else None
            raise UnavailableError(
                f"cannot renew the store's credentials ({cause or type(error).__name__}); "
                "check the role's trust policy, the identity token or the credential_process"
            ) from None

    def replaced(self, refused: "S3Client") -> bool:
        """Whether there are newer credentials than those of a client that the store has refused."""
        with self._renewing:
            old = self._credentials
            if self.current is refused and old and old.method in _FILES:
                try:
                    new = self._core.get_component("credential_provider").get_provider(old.method).load()
                except boto.BotoCoreError:
                    return False  # caught in the middle of a rewrite
                if new and new.get_frozen_credentials() != old.get_frozen_credentials():
                    self._credentials, self.current = new, self._client(new.get_frozen_credentials())
            return self.current is not refused


def _one_line(cause: object) -> str:
    return " ".join(str(cause).split())
