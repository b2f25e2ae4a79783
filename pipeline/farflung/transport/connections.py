"""A Redis client from a URL."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from farflung.core.errors import UsageError


def connect(url: str, timeout_s: float) -> redis.Redis:
    options: dict[str, Any] = {
        "protocol": 2,  # the shape of replies depends on it
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": timeout_s,
        "socket_connect_timeout": timeout_s,
    }
    try:
        client: redis.Redis = redis.Redis.from_url(url, **options)
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)  # rejects unknown options
    except (ValueError, TypeError, redis.RedisError):
        raise UsageError(
            "the Redis URL is not valid; write redis://[user:password@]host:6379 or rediss://..., "
            "and percent-encode special characters in the password"
        ) from None
    return client
