from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from farflung_services.local import bus
from support.servers import free_port

EPHEMERAL = Path("/proc/sys/net/ipv4/ip_local_port_range")


def test_no_port_is_handed_out_twice():
    with ThreadPoolExecutor(4) as pool:
        ports = list(pool.map(lambda _: free_port(), range(200)))
    assert len(set(ports)) == 200


@pytest.mark.skipif(not EPHEMERAL.exists(), reason="needs Linux")
@pytest.mark.parametrize("pick", [free_port, bus.free_port])
def test_a_server_gets_no_port_that_an_outgoing_connection_could_take(pick):
    assert max(pick() for _ in range(20)) < 32_768
