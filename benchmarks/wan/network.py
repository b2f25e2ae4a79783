"""Regions as network namespaces, each with one shaped link to the home namespace that this process runs in.

No namespace has a name, so each vanishes with its last process, and the machine's own network is never touched.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

HOME = "10.77.0.1"
_CLOSED = """
table inet farflung {
    chain input { type filter hook input priority 0; policy drop; iif lo accept; ct state established,related accept; }
}
"""
_CUT = """
table inet cut {
    chain arriving { type filter hook prerouting priority 0; iifname "%(device)s" drop; }
    chain leaving { type filter hook postrouting priority 0; oifname "%(device)s" drop; }
}
"""


@dataclass(frozen=True)
class Link:
    name: str
    mbps: float
    rtt_ms: float


@dataclass(frozen=True)
class Region:
    link: Link
    address: str
    inside: tuple[str, ...]
    """Put before a command, it runs the command in this region."""

    def bytes_moved(self) -> int:
        """Both ways, with every packet's headers."""
        counters = next(line for line in Path("/proc/net/dev").read_text().splitlines() if f"{self.link.name}:" in line)
        received, *_, sent = counters.partition(":")[2].split()[:9]
        return int(received) + int(sent)

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Packets vanish at the home end, so the region is told nothing and its connections hang."""
        _run("nft", "-f", "-", text=_CUT % {"device": self.link.name})
        try:
            yield
        finally:
            _run("nft", "delete", "table", "inet", "cut")


def _run(*command: object, text: str = "") -> None:
    subprocess.run([str(word) for word in command], input=text, text=True, check=True)


@contextmanager
def _held(*command: object) -> Iterator[int]:
    """A process that prints a line once it is ready, and ends with its input."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if not process.stdout.readline():
            raise RuntimeError(f"{' '.join(words)} failed")
        yield process.pid


@contextmanager
def regions(links: Sequence[Link], closed: bool = True) -> Iterator[list[Region]]:
    """Unless `closed`, regions accept connections, and reach each other by way of home."""
    if os.readlink("/proc/self/ns/net") == os.readlink(f"/proc/{os.getppid()}/ns/net"):
        raise RuntimeError("this changes the network that it runs in; start it with `unshare --net`")
    _run("ip", "link", "set", "lo", "up")
    _run("ip", "address", "add", f"{HOME}/32", "dev", "lo")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("0" if closed else "1")
    with ExitStack() as stack:
        made = [_connect(stack, link, f"10.77.{number}.2") for number, link in enumerate(links, 1)]
        for region in made if closed else ():
            _run(*region.inside, "nft", "-f", "-", text=_CLOSED)
        yield made


def _connect(stack: ExitStack, link: Link, address: str) -> Region:
    holder = stack.enter_context(_held("unshare", "--net", "sh", "-c", "echo ready; exec cat"))
    inside = ("nsenter", f"--net=/proc/{holder}/ns/net")
    wire = Path(__file__).with_name("wire.py")
    # A real cable does not slow down when the machines at its ends are busy.
    stack.enter_context(_held("nice", "-n", "-10", sys.executable, wire, link.name, "uplink", link.rtt_ms / 2000))
    _run("ip", "link", "set", "uplink", "netns", holder)
    _run(*inside, "ip", "link", "set", "lo", "up")
    shape = ("root", "tbf", "rate", f"{link.mbps}mbit", "burst", max(16_000, int(link.mbps * 500)), "latency", "100ms")
    for where, device, local, peer in (((), link.name, HOME, address), (inside, "uplink", address, HOME)):
        _run(*where, "ip", "address", "add", local, "peer", peer, "dev", device)
        _run(*where, "ip", "link", "set", device, "txqueuelen", 10_000, "up")
        _run(*where, "tc", "qdisc", "add", "dev", device, *shape)
    _run(*inside, "ip", "route", "add", "10.77.0.0/16", "dev", "uplink")
    return Region(link, address, inside)


def check_isolation(all_regions: Sequence[Region]) -> None:
    """A listener in each region must be reachable from that region, and neither from home nor from the next."""
    listen = "import socket, sys; s = socket.create_server(('', 7000)); print(flush=True); sys.stdin.read()"
    connect = "import socket, sys; socket.create_connection((sys.argv[1], 7000), 1)"
    for index, region in enumerate(all_regions):
        with _held(*region.inside, sys.executable, "-c", listen):
            tries = [
                subprocess.Popen([*where, sys.executable, "-c", connect, region.address], stderr=subprocess.DEVNULL)
                for where in (region.inside, (), all_regions[index - 1].inside)
            ]
            if (reached := [attempt.wait() == 0 for attempt in tries]) != [True, False, False]:
                raise RuntimeError(f"{region.link.name} is reached from itself, home and a peer: {reached}")
