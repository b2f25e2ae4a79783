"""A Redis client from a URL."""

from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from farflung.core.errors import UsageError

_REPLY_SHAPE = {"protocol": 2, "decode_responses": False}
"""Fixed, whatever a URL that is shared with other programs asks for."""


def connect(url: str, timeout_s: float) -> redis.Redis:
    options: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": timeout_s,
        "socket_connect_timeout": timeout_s,
    }
    try:
        parts = urlsplit(url)
        if parts.scheme != "unix" and (not parts.hostname or "@" in parts.path + parts.fragment):
            raise ValueError("no host, or a password that would be taken for one")
        pool = redis.ConnectionPool(**options | parse_url(url) | _REPLY_SHAPE)
        pool.connection_class(**pool.connection_kwargs)  # rejects unknown options
    except (ValueError, TypeError, redis.RedisError):
        raise UsageError(
            "the Redis URL is not valid; write redis://[user:password@]host:6379 or rediss://..., "
            "and percent-encode special characters in the password"
        ) from None
    return redis.Redis.from_pool(pool)
