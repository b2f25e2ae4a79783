"""HTTP connections on which an upload times out when it stalls, and not because it is long.

Both boto3 and Google's client send through urllib3, which sends a request's body under the *connect* timeout.
Python counts that timeout over a whole `sendall`. Google's client hands over 32 MiB at once, which in 3 s needs a link
of 90 Mbit/s. boto3 hands over 128 KiB, which fails when many uploads share a slow link, or when the link pauses.
"""

from functools import cache
from typing import Any

from urllib3 import PoolManager

from farflung.transport.store.interface import POOLED_CONNECTIONS

_PIECE_BYTES = 1 << 16


def allow_slow_uploads(manager: PoolManager, stall_s: float) -> PoolManager:
    """Make the manager's new connections send a body in small pieces, each of which has `stall_s` to leave."""
    manager.pool_classes_by_scheme = {
        scheme: pool_class if hasattr(pool_class, "sends_in_pieces") else _patient(pool_class, stall_s)
        for scheme, pool_class in manager.pool_classes_by_scheme.items()
    }
    return manager


@cache
def allow_slow_session(session: Any, stall_s: float) -> Any:
    """The same for a `requests` session's connections, both direct ones and those through a proxy."""

    def tune(adapter: Any) -> None:
        adapter.init_poolmanager(1, POOLED_CONNECTIONS)  # it keeps 10 connections by default
        allow_slow_uploads(adapter.poolmanager, stall_s)
        for_proxy = adapter.proxy_manager_for
        adapter.proxy_manager_for = lambda proxy, **options: allow_slow_uploads(for_proxy(proxy, **options), stall_s)

    for scheme in ("https://", "http://"):
        tune(session.get_adapter(scheme))
    return session


def _patient(pool_class: Any, stall_s: float) -> Any:
    class Connection(pool_class.ConnectionCls):  # type: ignore[misc]
        def send(self, data: Any) -> None:
            if self.sock is None or not isinstance(data, bytes):  # the first send connects, under its own timeout
                super().send(data)
                return
            self.sock.settimeout(stall_s)
            for start in range(0, len(data), _PIECE_BYTES):
                super().send(memoryview(data)[start : start + _PIECE_BYTES])

    class Pool(pool_class):  # type: ignore[misc]
        ConnectionCls = Connection
        sends_in_pieces = True

    return Pool
