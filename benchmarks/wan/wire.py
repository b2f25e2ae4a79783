"""A long cable: it holds every IP packet between two TUN devices for a time.

    python wire.py DEVICE DEVICE SECONDS

The kernel's own netem is often not built. Delaying packets, and not a TCP stream, leaves handshakes, slow start and
retransmission to the real TCP at each end. It ends with its standard input.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
BATCH = 64


def open_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


def carry(one: int, other: int, delay_s: float) -> None:
    far_end = {one: other, other: one}
    in_flight: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait_s = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select([one, other, 0], [], [], wait_s)[0]:
            if device == 0:
                return
            due = time.monotonic() + delay_s
            with suppress(BlockingIOError):
                for _ in range(BATCH):
                    in_flight.append((due, far_end[device], os.read(device, 2048)))
        now = time.monotonic()
        while in_flight and in_flight[0][0] <= now:
            with suppress(OSError):  # the device is not up yet
                os.write(*in_flight.popleft()[1:])


if __name__ == "__main__":
    devices = open_device(sys.argv[1]), open_device(sys.argv[2])
    print("ready", flush=True)
    carry(*devices, float(sys.argv[3]))
