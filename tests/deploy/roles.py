"""The policies and the ACL of infra/, loaded into real servers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template

from support.servers import MinioServer, RedisServer
from support.stores import Users
from support.tools import ROOT, installed


def _policy(url: str, role: str) -> dict:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    template = Template((ROOT / f"infra/aws/policies/{role}.json").read_text())
    return json.loads(template.substitute(partition="aws", bucket=bucket, prefix=prefix))


def store_user(minio: MinioServer, url: str, role: str, also_reads: str = "") -> dict[str, str]:
    policy = _policy(url, role)
    policy["Statement"] += _policy(also_reads, "reader")["Statement"] if also_reads else []
    return Users(minio).add(policy)


@contextmanager
def guarded_redis(folder: Path) -> Iterator[dict[str, str]]:
    """A URL for each user."""
    users = ("operator", "service", "learner")
    template = Template((ROOT / "infra/redis/users.acl").read_text())
    (folder / "users.acl").write_text(template.substitute({f"{user.upper()}_PASSWORD": f"of-{user}" for user in users}))
    with installed(lambda: RedisServer("--aclfile", str(folder / "users.acl"))) as server:
        yield {user: server.url.replace("//", f"//{user}:of-{user}@") for user in users} | {"default": server.url}
