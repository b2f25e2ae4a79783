"""Whether this site can use Redis. It writes only under a name of its own, which no run has."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import redis

from farflung.ledger.buses.address import found_url
from farflung.ledger.channel import ANNOUNCEMENTS, LEARNERS, PROGRESS, SYNCHRONIZERS
from farflung.ledger.ledger import Ledger
from farflung.schema.errors import AccessError, FarflungError
from farflung.transport.bus.redis_bus import RedisBus
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import redis_url
from farflung_services.preflight.findings import Finding, Role, failure, latency, tls

NAMESPACE = "doctor"
OLDEST = 7
_SLOW = "so messages will take the slow path, through the bucket"


def check_redis(url: str | None, role: Role, store: str | None = None) -> Iterator[Finding]:
    """A site can do without a Redis that nobody has named to it."""
    if given := redis_url(url):
        yield from _check(given, role)
        return
    found = None
    with suppress(FarflungError):  # the store's own checks say why
        found = found_url(Ledger.open(store, QUICK))
    none = Finding(
        "Redis reach", "failed", "none is given, and the run names none", "set FARFLUNG_REDIS, or start a synchronizer"
    )
    for finding in _check(found, role) if found else [none]:
        is_away = (finding.check, finding.verdict) == (none.check, none.verdict)
        yield replace(finding, verdict="warning", detail=f"{finding.detail}, {_SLOW}") if is_away else finding


def _check(address: str, role: Role) -> Iterator[Finding]:
    name = "Redis reach"
    try:
        with closing(RedisBus(address, NAMESPACE)) as bus:
            with bus.translated(), suppress(redis.exceptions.NoPermissionError):
                bus.client.ping()
            yield Finding(name, "ok", bus.url)
            parts = urlsplit(address)
            remedy = "turn TLS on in Redis, and use a rediss:// URL"
            yield tls("Redis TLS", parts.scheme == "rediss", parts.hostname or "", remedy)
            name = "Redis version"
            yield from judge_server(_info(bus))
            name = "Redis permissions"
            yield (permissions := _permissions(name, bus, role))
            if permissions.verdict != "failed":
                name = "Redis latency"
                slow_ms, remedy = (100, "run synchronizers beside Redis") if role == "service" else (1000, _TOO_FAR)
                yield latency(name, lambda: bus.tail(ANNOUNCEMENTS), slow_ms, remedy)
    except FarflungError as error:
        yield failure(name, error)


_TOO_FAR = "requests time out at 2.5 s; move Redis nearer, or mend the route"


def _info(bus: RedisBus) -> Mapping[str, Any]:
    with bus.translated(), suppress(redis.ResponseError):
        return dict(bus.client.info())
    return {}


def judge_server(info: Mapping[str, Any]) -> Iterator[Finding]:
    """From the reply to INFO, which unlike CONFIG is allowed on managed services."""
    unknown = "allow this user the INFO command, or check by hand for "
    version = str(info.get("valkey_version") or info.get("redis_version") or "")
    if not (major := version.partition(".")[0]).isdecimal():
        yield Finding("Redis version", "warning", "the server does not say", f"{unknown}version {OLDEST} or later")
    elif int(major) < OLDEST:
        yield Finding(
            "Redis version", "failed", f"{version} is too old", f"upgrade to Redis {OLDEST} or later, or Valkey"
        )
    else:
        yield Finding("Redis version", "ok", version)
    if (policy := info.get("maxmemory_policy")) is None:
        yield Finding("Redis eviction", "warning", "the server does not say", f"{unknown}maxmemory-policy noeviction")
    else:
        yield _eviction(str(policy), limited=info.get("maxmemory") != 0)
    if info.get("cluster_enabled"):
        yield Finding("Redis role", "failed", "it is in cluster mode", "use a single primary, or Sentinel")
    elif info.get("role") == "slave":
        yield Finding("Redis role", "failed", "it is a replica", "give FARFLUNG_REDIS the primary, or its Sentinels")


def _eviction(policy: str, limited: bool) -> Finding:
    name = "Redis eviction"
    if policy == "noeviction":
        return Finding(name, "ok", policy)
    if policy.startswith("volatile-"):
        return Finding(name, "ok", f"{policy}, which evicts only keys with a time to live, and a run has none")
    if not limited:
        return Finding(name, "ok", f"{policy}, but with no maxmemory nothing is evicted")
    detail = f"{policy} can remove a stream or a lease when memory is full, which costs a run a few seconds each time"
    return Finding(name, "warning", detail, "set maxmemory-policy to noeviction or volatile-lru")


def _permissions(name: str, bus: RedisBus, role: Role) -> Finding:
    learner: dict[str, Callable[[], object]] = {
        "report progress": partial(bus.send, PROGRESS, b""),
        "post its state": partial(bus.post, LEARNERS, NAMESPACE, b""),
        "read announcements": lambda: bus.read(bus.tail(ANNOUNCEMENTS), 0),
        "read leases": partial(bus.board, SYNCHRONIZERS),
    }
    service: dict[str, Callable[[], object]] = {
        "announce": partial(bus.send, ANNOUNCEMENTS, b""),
        "hold a lease": partial(bus.post, SYNCHRONIZERS, NAMESPACE, b""),
        "read progress": lambda: bus.read(bus.tail(PROGRESS), 0),
        "read learners' states": partial(bus.board, LEARNERS),
        "remove old states": partial(bus.unpost, LEARNERS, [NAMESPACE]),
    }
    denied = set()
    for action, attempt in (learner | service).items():
        try:
            attempt()
        except AccessError:
            denied.add(action)
    with suppress(FarflungError):
        bus.forget(PROGRESS, ANNOUNCEMENTS, LEARNERS, SYNCHRONIZERS)
    needed = learner if role == "learner" else [*service, "read announcements", "read leases"]
    remedy = f"sign in as the user {role} of infra/redis/users.acl"
    if lacking := [action for action in needed if action in denied]:
        return Finding(name, "failed", f"a {role} must, and cannot, {', '.join(lacking)}", remedy)
    if role == "learner" and "announce" not in denied:
        detail = "enough for a learner, but they also allow speaking for a synchronizer"
        return Finding(name, "warning", detail, f"at a site that only trains, {remedy}")
    return Finding(name, "ok", f"enough for a {role}")
