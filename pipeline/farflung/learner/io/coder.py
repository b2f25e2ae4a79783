"""What each rank does with its own share of a fragment. The script's thread only copies, and others do the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from farflung.learner.model.devices import Wait, no_wait
from farflung.learner.model.replica import Replica
from farflung.learner.ranks.calls import Calls, collective
from farflung.learner.ranks.marshalling import Handle
from farflung.numerics import deltas
from farflung.numerics.checksums import checksum
from farflung.numerics.memory import zeros
from farflung.numerics.pseudo_gradient import PseudoGradientEncoder
from farflung.numerics.values import FragmentValues
from farflung.schema.errors import CorruptError

Sent = Sequence[Handle | None] | None
Plan = tuple[Handle, Sequence[Handle], Sent, float, Handle]
"""A `Prepare` action's published copy, drift, sent contribution, share to keep and buffer."""


@dataclass
class _HostBuffer:
    """Room for our largest share. It is reused, which spares a step its page faults."""

    memory: Tensor
    values: FragmentValues | None = None
    released: Wait = no_wait
    """Returns once no device is still copying to or from it."""


def _local(handle: Handle | None) -> Any:
    return handle.local if handle else None


class Coder:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.calls.attach(self)

    @property
    def calls(self) -> Calls:
        return self._replica.calls

    @collective
    def set_up(self, buffer: Handle) -> None:
        """Also makes the first buffer, now and not in a step."""
        replica = self._replica
        self._encoders = [
            PseudoGradientEncoder(
                share.fragment,
                [replica.dtype(piece.tensor) for piece in share.fragment.pieces],
                [replica.dtype(piece.tensor) for piece in share.fragment.buffers],
                compress=replica.ranks.size == 1,  # or else the carrier does, once it has joined the shares
            )
            for share in replica.shares
        ]
        self._released: list[Wait] = [no_wait for _ in replica.shares]
        """For each published copy, from its last adoption."""
        replica.staging.pin(buffer, self._buffer(buffer).memory)

    def _buffer(self, handle: Handle) -> _HostBuffer:
        handle.local = handle.local or _HostBuffer(zeros(self._replica.largest_share).zero_())
        return cast(_HostBuffer, handle.local)

    @collective
    def capture(self, index: int, handle: Handle) -> None:
        shape, buffer = self._replica.shares[index].shape, self._buffer(handle)
        self._replica.staging.pin(handle, buffer.memory)
        buffers = [torch.empty(numel, dtype=dtype, device="cpu") for numel, dtype in shape.buffers]
        buffer.values = FragmentValues(buffer.memory[: shape.numel], buffers)
        buffer.released = self._replica.capture(index, buffer.values)

    def encode(
        self, index: int, buffer: Handle, published: Handle, feedback: Handle | None, codec: str, out: Sequence[Handle]
    ) -> None:
        """`out` takes the payload and the error."""
        buffer.local.released()
        coded = self._encoders[index].encode(published.local, buffer.local.values, _local(feedback), codec)
        out[0].local, out[1].local = coded

    def prepare(self, index: int, plan: Plan) -> None:
        """Leave what an adoption must mix in in the plan's buffer."""
        published, drift, sent, keep, handle = plan
        shape, buffer = self._replica.shares[index].shape, self._buffer(handle)
        buffer.released()
        own: Any = sent and tuple(map(_local, sent))
        buffer.values = self._encoders[index].carry_target(
            published.local, [update.local for update in drift], own, keep, shape, buffer.memory[: shape.numel]
        )

    @collective
    def adopt(self, index: int, published: Handle, keep: float, buffer: Handle | None, plan: Plan | None) -> None:
        """From `buffer` if there is one, which a `plan` has still to prepare."""
        replica = self._replica
        if plan:
            self.prepare(index, plan)
        if buffer:
            replica.staging.pin(buffer, buffer.local.memory)
            buffer.local.released = replica.adopt(index, keep, buffer.local.values, published.local)
        else:
            replica.staging.pin(index, published.local.parameters)
            self._released[index] = replica.adopt(index, keep, published.local, published.local)

    def apply(self, index: int, update: Handle, published: Handle) -> int | str | None:
        """Returns the new values' hash, or our share's checksum if there are others. None for a malformed update."""
        share, values = self._replica.shares[index], published.local
        self._released[index]()
        try:
            deltas.apply(update.local, share.shape, values)
        except CorruptError:
            return None
        return values.hash() if self._replica.ranks.size == 1 else checksum(values.parameters, share.blocks.indices())

    def fold(self, index: int, updates: Sequence[Handle], out: Handle) -> None:
        out.local = deltas.fold([update.local for update in updates], self._replica.shares[index].shape)
