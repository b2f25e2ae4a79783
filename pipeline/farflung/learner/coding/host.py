"""Coding on the CPU. The script's thread only copies, and from a GPU the values cross at full precision."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from farflung.learner.model.devices import Wait, no_wait
from farflung.learner.model.replica import Replica
from farflung.learner.ranks.messages import Handle
from farflung.numerics import deltas
from farflung.numerics.pseudo_gradient import PseudoGradientEncoder
from farflung.numerics.values import FragmentValues
from farflung.protocol.learner import actions as a


@dataclass
class HostBuffer:
    """Room for our largest share. It is reused, which spares a step its page faults."""

    memory: Tensor
    content: Any = None
    """What a coder's first half leaves for its second."""
    released: Wait = no_wait
    """Returns once no device is still copying to or from it."""


def local(handle: Handle | None) -> Any:
    return handle.local if handle else None


class HostCoder:
    """`capture` and `adopt` are for the script's thread, and the rest for the background."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._staging = replica, replica.staging
        self._encoders = [
            PseudoGradientEncoder(
                share.fragment,
                [replica.dtype(piece.tensor) for piece in share.fragment.pieces],
                [replica.dtype(piece.tensor) for piece in share.fragment.buffers],
            )
            for share in replica.shares
        ]
        self._released: list[Wait] = [no_wait for _ in replica.shares]
        """For each published copy, from its last adoption."""

    def capture(self, action: a.Capture, buffer: HostBuffer) -> None:
        shape = self._replica.shares[action.fragment].shape
        with self._staging.outbound(buffer.memory[: shape.room]) as vector:
            self._replica.capture(action.fragment, shape.within(vector))
        buffer.content = shape.within(buffer.memory)

    def encode(self, action: a.Capture, buffer: HostBuffer, compress: bool) -> tuple[bytes, object]:
        """The payload, and the feedback that it leaves."""
        encoder = self._encoders[action.fragment]
        return encoder.encode(action.published.local, buffer.content, local(action.feedback), action.codec, compress)

    def apply(self, action: a.Apply) -> None:
        self._released[action.fragment]()
        deltas.apply(action.update.local, self._replica.shares[action.fragment].shape, action.published.local)

    def fold(self, action: a.Apply) -> bytes:
        updates = [update.local for update in (*action.drift, action.update)]
        return deltas.fold(updates, self._replica.shares[action.fragment].shape)

    def prepare(self, action: a.Prepare, buffer: HostBuffer) -> None:
        shape, drift = self._replica.shares[action.fragment].shape, [update.local for update in action.drift]
        sent: Any = action.sent and tuple(map(local, action.sent))
        buffer.content = self._encoders[action.fragment].carry_target(
            action.published.local, drift, sent, action.keep, shape, buffer.memory[: shape.numel]
        )

    def adopt(self, action: a.Adopt, prepared: HostBuffer | None) -> None:
        index, published = action.fragment, action.published.local
        values: FragmentValues = prepared.content if prepared else published
        if not prepared:
            self._staging.pin(index, published.parameters)
        self._replica.adopt(index, action.keep, self._staging.inbound(values.parameters), published)
        if not prepared:
            self._released[index] = self._staging.wait
