"""The ranks of one learner. The first runs the protocol, and all share the work. One process is a group of one."""

import math
import socket
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

from farflung.learner.ranks import messages as m
from farflung.learner.ranks.messages import LEADER
from farflung.learner.signals.preemption import Preemption
from farflung.protocol.learner.actions import ModelAction
from farflung.schema.wire import digest
from farflung.transport.runtime import Runtime

T = TypeVar("T")

GLANCE_S = 0.1
"""The longest that the script's thread waits without looking up, since a signal does not wake it."""

GREETING_BYTES = 1 << 20
"""Enough for NCCL to use all its channels to a peer."""

Deliver = Callable[[int, bytes | memoryview | None], None]
"""Takes a rank's message, or None once that rank has gone. It must not wait."""


class Transport(Protocol):
    """Any thread may send, and one sender's messages arrive in order. Collectives are for the script's thread."""

    members: list[int]
    rank: int

    def listen(self, deliver: Deliver) -> None: ...

    def send(self, rank: int, message: bytes, wait: bool) -> None:
        """Without `wait`, the message is only handed over."""

    def all_gather(self, message: bytes) -> list[bytes]: ...

    def device_for(self, models: torch.device) -> torch.device:
        """Where `all_to_all` wants its tensors, if the model is on that device."""

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, sizes_in: list[int], sizes_out: list[int]) -> None:
        """Bytes, over the model's own backend."""

    def close(self, together: bool) -> None:
        """Only ranks that leave `together` can free what they share without waiting for each other."""


class RankGroup:
    carry_out: Callable[[m.Order | m.Share], None]
    """Does this rank's part of an action. It gets a model action on the script's thread."""
    collect: Callable[[m.Report], None]
    """On the leader."""

    def __init__(self, transport: Transport | None = None, runtime: Runtime | None = None) -> None:
        self.runtime, self._transport = runtime or Runtime(), transport
        self.members, self.rank = (transport.members, transport.rank) if transport else ([0], LEADER)
        self.size, self.leads = len(self.members), self.rank == LEADER
        self.preemption = Preemption(self.runtime.now)
        self.codec = m.Codec(self.leads)
        self.attend_device: Callable[[], None] = lambda: None
        """Starts what the background needs of this rank's device. The script's thread calls it as it steps or waits."""
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")
        """For `all_to_all`, on the device that it wants. That need not be the current one."""
        self.gone: set[int] = set()
        self.inboxes: list[deque[m.Message]] = [deque() for _ in self.members]
        """What each rank has sent for the script's thread."""
        self.outlooks: deque[m.Outlook] = deque()
        self._arrived, self._closed = self.runtime.event(), False
        if transport:
            transport.listen(self._deliver)

    @property
    def transport(self) -> Transport:
        assert self._transport is not None, "a group of one has nobody to talk to"
        return self._transport

    def close(self, together: bool = False) -> None:
        if self._transport and not self._closed:
            self._closed = True
            self._transport.close(together)

    def disband(self) -> None:
        """Go on without the other ranks, which no longer answer."""
        self.close()
        self.size, self.gone, self.inboxes = 1, set(), [deque() for _ in self.members]

    # Messages.

    def send(self, ranks: Iterable[int], message: m.Message, wait: bool = False) -> None:
        """Raises if one of the ranks has gone, once the others have the message."""
        packed, failure = None, None
        for rank in ranks:
            packed = packed or self.codec.pack(message)
            try:
                if rank in self.gone or self._closed:
                    raise m.rank_gone(rank)
                self.transport.send(rank, packed, wait)
            except m.RankGoneError as error:
                failure = error
        if failure:
            raise failure

    def broadcast(self, message: m.Message) -> None:
        """From the leader. It notices a rank that has gone when it next needs to hear from it."""
        if self.size > 1:
            with suppress(m.RankGoneError):
                self.send(range(1, self.size), message)

    def order(self, orders: Sequence[m.Order]) -> None:
        """Have every rank do its part. The leader does not wait for the others."""
        if orders:
            self.broadcast(m.Orders(tuple(orders), self.codec.take_dropped()))
        for order in orders:
            self.carry_out(order)

    def report(self, report: m.Report) -> None:
        if self.leads:
            self.collect(report)
        else:
            with suppress(m.RankGoneError):  # the script's thread finds that out for itself
                self.send([LEADER], report)

    def _deliver(self, sender: int, packed: bytes | memoryview | None) -> None:
        if self._closed:
            return
        message = None if packed is None else self.codec.unpack(packed)
        if message is None:
            self.gone.add(sender)
        elif isinstance(message, m.Orders):
            self._take_orders(message)
        elif isinstance(message, m.Report):
            self.collect(message)
        elif isinstance(message, m.Share):
            self.carry_out(message)
        else:
            self.inboxes[sender].append(message)
        if message is None or self.inboxes[sender]:
            self._arrived.set()

    def _take_orders(self, message: m.Orders) -> None:
        self.codec.forget(message.dropped)
        for order in message.orders:
            if isinstance(order.action, ModelAction):
                self.inboxes[LEADER].append(order)
            else:
                self.carry_out(order)

    def peek(self, rank: int, time_left_s: Callable[[], float] = lambda: math.inf) -> m.Message:
        """Wait for a rank's next message, and leave it in the inbox."""
        while not self.inboxes[rank]:
            self._arrived.clear()
            has_gone = rank in self.gone or self._closed  # first, since its last message comes before that
            if self.inboxes[rank]:
                break
            if has_gone or time_left_s() <= 0:
                raise m.rank_gone(rank)
            self.attend_device()
            self._arrived.wait(GLANCE_S)
        return self.inboxes[rank][0]

    def hear_leader(self) -> m.Answer | None:
        """Wait for one message from the leader, and act on it."""
        self.peek(LEADER)
        message = self.inboxes[LEADER].popleft()
        match message:
            case m.Order():
                self.carry_out(message)
            case m.Outlook():
                self.outlooks.append(message)
            case m.Failure(error, signal_age_s):
                self.preemption.notice_age(signal_age_s)
                raise error
        return message if isinstance(message, m.Answer) else None

    # Collectives. Every rank calls them, in the same order.

    def lead(self, work: Callable[[], T]) -> T:
        """The leader does `work`, and the others carry out its orders meanwhile. All get its result, or its error."""
        if not self.leads:
            answer = None
            while answer is None:
                answer = self.hear_leader()
            return cast(T, answer.value)
        try:
            result = work()
        except Exception as error:
            self.broadcast(m.Failure(error, self.preemption.age_s))
            raise
        self.broadcast(m.Answer(result))
        return result

    def all_gather(self, value: object) -> list[Any]:
        """Every rank's value. Lists come back as tuples."""
        if self.size == 1:
            return [value]
        return [self.codec.unpack(part) for part in self.transport.all_gather(self.codec.pack(value))]

    def distinct(self, value: object) -> tuple[list[Any], list[int]]:
        """For a large value that many ranks have alike: each different one, and which of those each rank has."""
        packed = self.codec.pack(value)
        digests = self.all_gather(digest(packed))
        firsts = sorted({digests.index(one) for one in digests})
        if len(firsts) == 1:
            return [self.codec.unpack(packed)], [0] * self.size
        gathered = self.transport.all_gather(packed if self.rank in firsts else b"")
        return [self.codec.unpack(gathered[rank]) for rank in firsts], [firsts.index(digests.index(d)) for d in digests]

    def prepare_all_to_all(self, models: torch.device, room: int) -> None:
        """On a GPU, take the memory now. NCCL too allocates for each pair of ranks when they first talk."""
        device = self.transport.device_for(models) if self.size > 1 else torch.device("cpu")
        self._room = torch.empty(0 if device.type == "cpu" else room, dtype=torch.uint8, device=device)
        if device.type != "cpu":
            sizes = [GREETING_BYTES] * self.size
            outgoing, incoming = self.all_to_all_room(sum(sizes), sum(sizes))
            self.transport.all_to_all(incoming, outgoing, sizes, sizes)

    def all_to_all_room(self, outgoing: int, incoming: int) -> tuple[Tensor, Tensor]:
        size = outgoing + incoming
        room = self._room if size <= len(self._room) else self._room.new_empty(size)
        return room[:outgoing], room[outgoing:size]

    def agree(self, attempt: Callable[[], T]) -> T:
        """Run something on every rank. If it fails on one, it raises on all."""
        try:
            result = attempt()
        except Exception as error:
            self.all_gather(m.portable(error, f"on rank {self.rank}: "))
            raise
        for failure in filter(None, self.all_gather(None)):
            raise failure
        return result

    def across_nodes(self, willing: bool) -> list[int]:
        """The ranks that are willing, in an order that takes one of every node before a second of any."""
        taken: Counter[str] = Counter()
        turns = {}
        for rank, host in enumerate(self.all_gather(socket.gethostname() if willing else None)):
            if host is not None:
                turns[rank] = taken[host]
                taken[host] += 1
        return sorted(turns, key=turns.__getitem__)
