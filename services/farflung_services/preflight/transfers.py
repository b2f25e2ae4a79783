"""How long bytes take between a bucket and a learner or a synchronizer, and what holds them back."""

import math

from farflung.transport.store.interface import CONNECTIONS_PER_OBJECT, PART_BYTES, connections_for
from farflung_services.preflight.job import Job

STORE_S = 0.03
"""A request from a synchronizer to its bucket."""
PAYLOAD_SHARE = 0.95
"""What the IP and TCP headers leave of a link."""
FIRST_WINDOW_BYTES = 14_600
LARGEST_WINDOW_BYTES = 3 << 20
CONNECTION_BYTES_PER_S = 85e6
"""What S3 gives one connection."""
TRANSFERS = 4
"""Fragments that a rank moves at once in each direction."""


def bytes_per_s(mbps: float | None) -> float:
    return math.inf if mbps is None else PAYLOAD_SHARE * mbps * 1e6 / 8


def _connections(size: float, most: int) -> int:
    return min(most, math.ceil(size / PART_BYTES)) if size > 2 * PART_BYTES else 1


def transfer_rate(job: Job, size: float) -> tuple[float, str]:
    """Bytes a second for one of a learner's objects, and what sets them."""
    count = _connections(size, CONNECTIONS_PER_OBJECT)
    connections = "one connection" if count == 1 else f"{count} connections"
    window = LARGEST_WINDOW_BYTES * 1000 / job.rtt_ms if job.rtt_ms else math.inf
    return min(
        (bytes_per_s(job.link_mbps), "a node's link"),
        (bytes_per_s(job.site_mbps), "the site's link"),
        (count * window, f"the TCP window of {connections} over {job.rtt_ms:g} ms"),
        (count * CONNECTION_BYTES_PER_S, f"what a bucket gives {connections}"),
    )


def transfer_s(job: Job, size: float) -> float:
    """One request on a connection that has been idle, so that its window starts small and doubles."""
    rtt_s, (rate, _) = job.rtt_ms / 1000, transfer_rate(job, size)
    ramp = min(size, rate * rtt_s)
    return rtt_s * max(1.0, math.log2(max(1.0, ramp / FIRST_WINDOW_BYTES))) + size / rate


def busy_s(job: Job, size: float, objects: int) -> float:
    """For how long so many objects keep a learner busy. They are dealt round its ranks, nodes first."""
    return max(
        math.ceil(objects / job.nodes) * size / bytes_per_s(job.link_mbps),
        objects * size / bytes_per_s(job.site_mbps),
        math.ceil(objects / job.ranks) * transfer_s(job, size) / TRANSFERS,
    )


def all_at_once_s(job: Job, size: float, objects: int) -> float:
    return max(busy_s(job, size, objects), transfer_s(job, size))


def synchronizer_transfer_s(job: Job, size: float, objects: int = 1) -> float:
    """For objects that travel side by side."""
    rate = _connections(size, connections_for(job.sync_cores)) * CONNECTION_BYTES_PER_S
    turns = math.ceil(objects / connections_for(job.sync_cores))
    return STORE_S + max(turns * size / rate, objects * size / bytes_per_s(job.sync_link_mbps))
