"""Evening out with the codecs on the GPU too. It holds a whole fragment, and only codes cross to the host and back."""

import torch
from torch import Tensor

from farflung.learner.coding.device import coded_bytes, integers
from farflung.learner.coding.isotropic import SideStreamIsotropic, own_fragments
from farflung.learner.model.replica import Replica
from farflung.numerics import deltas, device_kernels
from farflung.numerics.codecs import CODECS
from farflung.numerics.codecs.integers import Integers
from farflung.schema.layout import BLOCK


def device_bytes(replica: Replica) -> int:
    """What a `DeviceIsotropic` takes, beyond the room for one matrix."""
    numel = max((replica.shapes[index].numel for index in own_fragments(replica)), default=0)
    return 4 * numel + coded_bytes(numel)


class DeviceIsotropic(SideStreamIsotropic):
    host_bytes_a_value = coded_bytes(BLOCK) / BLOCK

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica)
        with self._side.queue():
            self._values = torch.empty(self._numel, dtype=torch.float32, device=replica.device)
            self._coded = torch.empty(coded_bytes(self._numel), dtype=torch.uint8, device=replica.device)

    def recode(self, index: int, payload: bytes, codec: str) -> bytes:
        shape = self._replica.shapes[index]
        with self._host_memory() as memory:
            reader = deltas.unpack(payload, shape, memory)
            self._on_device(
                memory, lambda: self._recode(index, memory, integers(reader.codec), integers(CODECS[codec]))
            )
            return deltas.pack(memory, codec, shape.numel, reader.buffers())

    def _recode(self, index: int, memory: Tensor, fine: Integers, coarse: Integers) -> None:
        values = self._values[: self._replica.shapes[index].numel].zero_()
        size_in, size_out = coded_bytes(len(values), fine), coded_bytes(len(values), coarse)
        self._coded[:size_in].copy_(memory[:size_in], non_blocking=True)
        device_kernels.add(self._coded, fine, values)
        self._even_out_all(index, values)
        device_kernels.encode(values, coarse, self._coded)
        memory[:size_out].copy_(self._coded[:size_out], non_blocking=True)
