"""Coding on the GPU, so that only codes cross to the host and back. The payloads are the CPU's, to the bit.

The GPU holds a *mirror* of the version that the model last adopted, and the error feedback. The published copy stays on
the host too: there an update can be checked against its record at once, and not only between two steps.
"""

import math
import weakref
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from farflung.learner.coding.host import HostBuffer, HostCoder, local
from farflung.learner.model.replica import Replica
from farflung.numerics import deltas, device_kernels
from farflung.numerics.codecs import CODECS, Codec
from farflung.numerics.codecs.integers import Integers
from farflung.numerics.values import FragmentValues
from farflung.protocol.learner import actions as a
from farflung.schema.layout import BLOCK

IN_FLIGHT = 0.5
"""The share of the fragments for which there is room for a second feedback, as a round in flight needs."""
TRIAL_VALUES = 64 * BLOCK


def integers(codec: Codec) -> Integers:
    assert isinstance(codec, Integers)
    return codec


_INT8 = integers(CODECS["int8"])


def coded_bytes(numel: int, codec: Codec = _INT8) -> int:
    return sum(codec.sizes(numel))


@dataclass(eq=False)
class _Feedback:
    coded: Tensor


@dataclass(frozen=True)
class _Unpacked:
    """A payload's planes, in host memory."""

    coded: Tensor
    codec: Integers


def _feedbacks(replica: Replica) -> int:
    return math.ceil((1 + IN_FLIGHT) * len(replica.shares))


def device_bytes(replica: Replica) -> int:
    """What a `DeviceCoder` takes."""
    sizes = [share.shape.numel for share in replica.shares]
    return 4 * sum(sizes) + sum(sizes) // BLOCK + (_feedbacks(replica) + 1) * coded_bytes(max(sizes))


def try_kernels(device: torch.device, codecs: set[str]) -> None:
    """Compile them now, and not in a step. Raises unless this GPU and this Triton give the CPU's bits."""
    values = torch.arange(TRIAL_VALUES, device="cpu").float().sin()
    coded = torch.zeros(coded_bytes(TRIAL_VALUES), dtype=torch.uint8, device=device)
    for name in sorted({*codecs, "int8"}):
        codec, here, there = integers(CODECS[name]), values.clone(), values.to(device, copy=True)
        device_kernels.encode(there, codec, coded)
        same = deltas.pack(coded.cpu(), name, TRIAL_VALUES, {}) == deltas.encode(here, name)
        same &= torch.equal(there.cpu(), here)
        device_kernels.add(coded, codec, there)
        if not (same and torch.allclose(there.cpu(), values, atol=1e-6)):
            raise RuntimeError(f"its {name} codes are not the CPU's")
    device_kernels.add(coded, _INT8, there, -1)
    device_kernels.pseudo_gradient(there, there, coded)
    device_kernels.round_drift(there, there, coded)
    device_kernels.carry_target(there, there, 0.5)


class DeviceCoder(HostCoder):
    """The kernels run on the script's own stream, between two steps. Only the copies run beside training."""

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        device, sizes = replica.device, [share.shape.numel for share in replica.shares]
        self._mirrors = [torch.empty(numel, dtype=torch.float32, device=device) for numel in sizes]
        self._stale = set(range(len(sizes)))
        """The mirrors that the drift does not lead from exactly."""
        self._forms = [encoder.forms().to(device) for encoder in self._encoders]
        self._coded = self._staging.shared(torch.empty(coded_bytes(max(sizes)), dtype=torch.uint8, device=device))
        self._spare = [torch.empty_like(self._coded) for _ in range(_feedbacks(replica))]

    def _new_feedback(self) -> _Feedback | None:
        """More than was planned for takes memory of its own. Without any, training comes first."""
        with suppress(torch.OutOfMemoryError):
            feedback = _Feedback(self._spare.pop() if self._spare else torch.empty_like(self._coded))
            weakref.finalize(feedback, self._spare.append, feedback.coded).atexit = False
            return feedback
        return None

    def capture(self, action: a.Capture, buffer: HostBuffer) -> None:
        index, codec, staging = action.fragment, integers(CODECS[action.codec]), self._staging
        shape = self._replica.shares[index].shape
        vector = staging.vector(shape.room)
        self._replica.capture(index, shape.within(vector))
        values = vector[: shape.numel]
        device_kernels.pseudo_gradient(self._mirrors[index], values, self._forms[index])
        if feedback := local(action.feedback):
            device_kernels.add(feedback.coded, _INT8, values)
        device_kernels.encode(values, codec, self._coded)
        if error := self._new_feedback():
            device_kernels.encode(codec.fade(values), _INT8, error.coded)
        size = coded_bytes(shape.numel, codec)
        staging.copy(buffer.memory.view(torch.uint8)[:size], self._coded[:size])
        staging.copy(buffer.memory[shape.numel : shape.room], vector[shape.numel :])
        buffer.content = error

    def encode(self, action: a.Capture, buffer: HostBuffer, compress: bool) -> tuple[bytes, object]:
        shape, error, buffer.content = self._replica.shares[action.fragment].shape, buffer.content, None
        encoder, captured = self._encoders[action.fragment], shape.within(buffer.memory)
        changed = encoder.changed(captured.buffers, action.published.local.buffers)
        return deltas.pack(buffer.memory.view(torch.uint8), action.codec, shape.numel, changed, compress), error

    def fold(self, action: a.Apply) -> bytes:
        self._stale.add(action.fragment)
        return super().fold(action)

    def prepare(self, action: a.Prepare, buffer: HostBuffer) -> None:
        """It only decompresses. A drift that is too long for the buffer goes on in memory that is not pinned."""
        shape, room = self._replica.shares[action.fragment].shape, buffer.memory.view(torch.uint8)
        buffer.content = []
        for payload in (*action.drift, *(action.sent[:1] if action.sent else ())):
            if len(room) < coded_bytes(shape.numel):
                room = torch.empty(coded_bytes(shape.numel), dtype=torch.uint8, device="cpu")
            codec = integers(deltas.unpack(payload.local, shape, room).codec)
            size = coded_bytes(shape.numel, codec)
            buffer.content.append(_Unpacked(room[:size], codec))
            room = room[size:]

    def adopt(self, action: a.Adopt, prepared: HostBuffer | None) -> None:
        index, published = action.fragment, action.published.local
        if action.carry and prepared:
            values = self._carry_target(action.carry, prepared.content)
        else:
            values = self._load_mirror(index, published)
        self._replica.adopt(index, action.keep, values, published)

    def _load_mirror(self, index: int, published: FragmentValues) -> Tensor:
        """At a join, a reset or a rollback, or far behind. The memory is not pinned, so the call has read it all."""
        self._stale.discard(index)
        return self._mirrors[index].copy_(published.parameters, non_blocking=True)

    def _carry_target(self, action: a.Prepare, unpacked: list[_Unpacked]) -> Tensor:
        """As `PseudoGradientEncoder.carry_target`. On the way, the mirror takes the new version."""
        index, mirror = action.fragment, self._mirrors[action.fragment]
        gap, stale = self._staging.vector(len(mirror)).zero_(), index in self._stale
        if stale:
            self._load_mirror(index, action.published.local)
        for update in unpacked[: len(action.drift)]:
            self._add(update, *((gap,) if stale else (gap, mirror)))
        device_kernels.round_drift(mirror, gap, self._forms[index])
        if action.sent:
            self._add(unpacked[-1], gap)
            for feedback, sign in ((local(action.sent[1]), -1), (local(action.sent[2]), 1)):
                if feedback:
                    device_kernels.add(feedback.coded, _INT8, gap, sign)
        device_kernels.carry_target(mirror, gap, action.keep)
        return gap

    def _add(self, payload: _Unpacked, *targets: Tensor) -> None:
        self._staging.copy(self._coded[: len(payload.coded)], payload.coded)
        self._staging.await_copies()
        for target in targets:
            device_kernels.add(self._coded, payload.codec, target)
