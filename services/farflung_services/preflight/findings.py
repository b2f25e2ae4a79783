"""What the doctor reports."""

import ipaddress
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from farflung.schema.errors import FarflungError

Role = Literal["learner", "service"]
"""A service is a synchronizer, the admin service or an admin command."""
Verdict = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    detail: str
    remedy: str = ""
    figures: dict[str, float] = field(default_factory=dict)


def failure(check: str, error: FarflungError) -> Finding:
    """Our errors already read 'cause; remedy'."""
    cause, _, remedy = str(error).partition("; ")
    return Finding(check, "failed", cause, remedy or "run the doctor again; if it repeats, the store or link is faulty")


def tls(check: str, encrypted: bool, host: str, remedy: str) -> Finding:
    """For a server that has answered, so that a certificate has already been verified."""
    if encrypted:
        return Finding(check, "ok", "encrypted, and the certificate is trusted")
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host in ("localhost", "")
    if local:
        return Finding(check, "ok", "not encrypted, and on this machine")
    return Finding(check, "warning", "not encrypted, so anyone on the path can read and alter the traffic", remedy)


def latency(check: str, request: Callable[[], object], slow_ms: float, remedy: str) -> Finding:
    samples = []
    for _ in range(5):
        began = time.perf_counter()
        request()
        samples.append(1000 * (time.perf_counter() - began))
    median = statistics.median(samples)
    verdict: Verdict = "warning" if median > slow_ms else "ok"
    return Finding(check, verdict, f"{median:.1f} ms", remedy if median > slow_ms else "", {"latency_ms": median})
