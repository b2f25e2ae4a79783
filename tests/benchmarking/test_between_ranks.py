"""What `benchmarks.ranks` measures with."""

import os
import socket

import pytest
from benchmarks.ranks import as_one, bytes_between

from support.servers import HOST
from support.tools import tool


@pytest.mark.server
def test_only_connections_with_both_ends_among_the_ranks_count(redis_server):
    tool("ss")
    with socket.create_server((HOST, 0)) as server:
        near, (far, _) = socket.create_connection(server.getsockname()), server.accept()
    before = bytes_between([os.getpid()])
    with near, far, redis_server.client() as outside:
        for sender, receiver, size in ((near, far, 3000), (far, near, 500)):
            sender.sendall(bytes(size))
            receiver.recv(size, socket.MSG_WAITALL)
        outside.echo(bytes(10_000))
        assert bytes_between([os.getpid()]) - before == 3500


def test_the_rank_that_is_held_longest_holds_each_step():
    assert as_one([{"began": [0, 1], "held": [3, 1]}, {"began": [0, 1], "held": [2, 5]}])["held"] == [3, 5]
