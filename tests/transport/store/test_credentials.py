"""Credentials that stop working in mid-run are replaced without a restart. MinIO issues and refuses them."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import boto3
import pytest

from farflung.schema.errors import AccessError, UnavailableError
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import open_store
from support.stores import Users

EVERYTHING = {
    "Version": "2012-10-17",
    "Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::*"}],
}


@pytest.fixture
def issue(minio_server, s3_url, monkeypatch):
    """A call that gives temporary credentials, and a call that ends them."""
    users = Users(minio_server)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    def session():
        user = users.add(EVERYTHING)
        sts = boto3.Session(*user.values()).client("sts", endpoint_url=minio_server.endpoint)
        role = sts.assume_role(RoleArn="arn:minio:iam:::role/unused", RoleSessionName="test")
        return role["Credentials"], lambda: users.remove(user)

    return session


def test_a_rewritten_credentials_file_is_read_again(issue, s3_url, tmp_path, monkeypatch):
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))

    def rotate():
        keys, end = issue()
        file.write_text(
            f"[default]\naws_access_key_id={keys['AccessKeyId']}\naws_secret_access_key={keys['SecretAccessKey']}\n"
            f"aws_session_token={keys['SessionToken']}\n"
        )
        return end

    end = rotate()
    store = open_store(s3_url)
    store.put("key", b"x")
    end()
    with pytest.raises(AccessError):
        store.exists("key")
    file.write_text("[defau")
    with pytest.raises(AccessError):
        store.exists("key")
    file.unlink()
    end = rotate()
    assert store.exists("key")
    rotate()
    end()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda number: store.create(f"new/{number}", b"x"), range(8)))


def test_expiring_credentials_are_renewed_and_a_failed_renewal_passes(issue, s3_url, tmp_path, monkeypatch):
    answer = tmp_path / "answer.json"
    (tmp_path / "config").write_text(f"[profile store]\ncredential_process = cat {answer}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("FARFLUNG_S3_PROFILE", "store")

    def candidate(keys, minutes):
        expiry = datetime.now(UTC) + timedelta(minutes=minutes)
        answer.write_text(json.dumps(keys | {"Version": 1, "Expiration": expiry.isoformat()}))

    (first, end), (second, _) = issue(), issue()
    candidate(first, 5)  # boto3 renews what has under ten minutes left
    store = open_store(s3_url, QUICK)
    store.put("key", b"x")
    end()
    with pytest.raises(AccessError):
        store.get("key", 1)
    for spoil in (answer.unlink, lambda: answer.write_text("not JSON"), lambda: candidate(first, -1)):
        spoil()
        with pytest.raises(UnavailableError, match="cannot renew"):
            store.get("key", 1)
    candidate(second, 60)
    assert store.get("key", 1) == b"x"
