"""What a cloud's machine can ask about itself. Nothing is asked unless SkyPilot says in which cloud the job runs."""

import json
import os
import socket
from contextlib import suppress
from http.client import HTTPException
from urllib.request import ProxyHandler, Request, build_opener

_LINK_LOCAL = "169.254.169.254"
_QUESTIONS = {
    "aws": {"address": "latest/meta-data/public-ipv4", "notice": "latest/meta-data/spot/instance-action"},
    "gcp": {
        "address": "computeMetadata/v1/instance/network-interfaces/0/access-configs/0/external-ip",
        "notice": "computeMetadata/v1/instance/preempted",
    },
    "azure": {
        "address": "metadata/instance/network/interface/0/ipv4/ipAddress/0/publicIpAddress?api-version=2021-02-01&format=text",  # noqa: E501
        "notice": "metadata/scheduledevents?api-version=2020-07-01",
    },
}
_NOTICES = {"aws": '"action"', "gcp": "TRUE", "azure": '"Preempt"'}


def _cloud() -> str:
    cloud = str(json.loads(os.environ.get("SKYPILOT_CLUSTER_INFO") or "{}").get("cloud")).lower()
    is_off = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return cloud if cloud in _QUESTIONS and (not is_off or "FARFLUNG_METADATA" in os.environ) else ""


def _ask(question: str) -> str:
    """Empty if there is no answer."""
    if not (cloud := _cloud()):
        return ""
    service, opener = os.environ.get("FARFLUNG_METADATA") or f"http://{_LINK_LOCAL}", build_opener(ProxyHandler({}))

    def get(path: str, headers: dict[str, str], method: str = "GET") -> str:
        with opener.open(Request(f"{service}/{path}", headers=headers, method=method), timeout=2) as reply:
            return str(reply.read(1 << 16).decode(errors="replace")).strip()

    with suppress(OSError, HTTPException):
        headers = {"Metadata-Flavor": "Google"} if cloud == "gcp" else {"Metadata": "true"}
        if cloud == "aws":
            token = get("latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
            headers = {"X-aws-ec2-metadata-token": token}
        return get(_QUESTIONS[cloud][question], headers)
    return ""


def own_address() -> str:
    """At which other sites are most likely to reach this machine."""
    return _ask("address") or "".join(os.environ.get("SKYPILOT_NODE_IPS", "").split()[:1]) or socket.getfqdn()


def is_being_reclaimed() -> bool:
    """A spot machine is told 30 s or 2 minutes ahead, but its processes get no signal until it shuts down."""
    return bool(answer := _ask("notice")) and _NOTICES[_cloud()] in answer
