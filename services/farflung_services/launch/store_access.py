"""How a job reaches the bucket. One on another machine never gets the operator's own credentials."""

import json
import os
import re
from collections.abc import Iterable
from importlib.resources import files
from string import Template
from typing import Literal

from farflung.schema.errors import UsageError
from farflung_services.launch.fleet_file import Site

StoreRole = Literal["learner", "service"]

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ENDPOINTS = ("FARFLUNG_S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
ADDRESS = (*_ENDPOINTS, "AWS_REGION", "AWS_DEFAULT_REGION", "AZURE_STORAGE_ACCOUNT")
CREDENTIALS = {
    "s3": (*KEYS, "AWS_PROFILE", "FARFLUNG_S3_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS",),
    "az": ("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_CONNECTION_STRING", "AZURE_CLIENT_SECRET"),
}
"""The variables that give an identity, by the store's scheme."""
OPERATORS = {name for names in CREDENTIALS.values() for name in names}
_CLOUDS = {"s3": "aws", "gs": "gcp", "az": "azure"}
_TO_WRITE = {
    "s3": 'secrets = { AWS_ACCESS_KEY_ID = "$ROLE_KEY_ID", AWS_SECRET_ACCESS_KEY = "$ROLE_SECRET" }',
    "gs": 'env = { GOOGLE_APPLICATION_CREDENTIALS = "FILE" }',
    "az": 'secrets = { AZURE_STORAGE_SAS_TOKEN = "$ROLE_SAS" }',
}
LIFETIME_S = 365 * 86_400


def is_named(site: Site, store: str) -> bool:
    """A machine's own identity counts only in the store's cloud, or on Kubernetes, which can federate."""
    scheme, separator, _ = store.partition("://")
    if not separator or {*CREDENTIALS[scheme]} & {*site.secrets, *site.env}:
        return True
    cloud = site.place.partition("/")[0].lower()
    return bool(site.identity) and (site.backend != "skypilot" or cloud in (_CLOUDS[scheme], "k8s", "kubernetes"))


def missing(key: str, store: str, role: StoreRole) -> UsageError:
    scheme = store.partition("://")[0]
    return UsageError(
        f"{key} has no credentials for the store, and yours are not copied to other machines; give it those of the "
        f"{role} role in docs/clouds.md. Write {_TO_WRITE[scheme]}, or for machines in {_CLOUDS[scheme]} that have "
        'the role, identity = "ITS NAME"'
    )


def policy(role: StoreRole, store: str) -> str:
    """As short as it goes, since a session's policy may have only 2,048 characters."""
    bucket, _, prefix = store.removeprefix("s3://").partition("/")
    template = Template(files(__package__).joinpath(f"policies/{role}.json").read_text())
    document = json.loads(template.substitute(partition="aws", bucket=bucket, prefix=json.dumps(prefix)[1:-1]))
    for statement in document["Statement"]:
        del statement["Sid"]
        statement["Resource"] = [resource.replace("//", "/") for resource in statement["Resource"]]
    return json.dumps(document, separators=(",", ":"))


def _first(variables: Iterable[str]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def own_endpoint(store: str) -> str | None:
    """Of a store that may issue keys for as long as a run lasts, as MinIO and Silo do. Those of AWS last 36 hours."""
    return _first(_ENDPOINTS) if store.startswith("s3://") and not re.search(r"[*?$]", store) else None


def scoped_keys(store: str, role: StoreRole) -> dict[str, str] | None:
    """For this role in this run alone, if the store issues such."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.parsers import ResponseParserError

    if not (endpoint := own_endpoint(store)):
        return None
    try:
        session = boto3.Session(profile_name=_first(["FARFLUNG_S3_PROFILE"]))
        config = Config(connect_timeout=5, read_timeout=15, parameter_validation=False)
        tokens = session.client("sts", session.region_name or "us-east-1", endpoint_url=endpoint, config=config)
        issued = tokens.assume_role(Policy=policy(role, store), DurationSeconds=LIFETIME_S)["Credentials"]
    except (BotoCoreError, ClientError, ResponseParserError, KeyError):
        return None
    return dict(zip(KEYS, (issued["AccessKeyId"], issued["SecretAccessKey"], issued["SessionToken"]), strict=True))
