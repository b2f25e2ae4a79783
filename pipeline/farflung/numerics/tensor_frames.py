"""Tensors as the frames of a payload, to the bit."""

from collections.abc import Iterator

import torch
from torch import Tensor

from farflung.schema.frames import RAW_FRAME_BYTES, Reader, Writer


def as_bytes(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor, and a copy of any other."""
    flat = tensor.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _stretches(tensor: Tensor) -> Iterator[Tensor]:
    data = as_bytes(tensor)
    for start in range(0, len(data), RAW_FRAME_BYTES):
        yield data[start : start + RAW_FRAME_BYTES]


def write_tensor(writer: Writer, tensor: Tensor, compress: bool = True) -> None:
    for stretch in _stretches(tensor):
        writer.frame(stretch.cpu().numpy().data, compress)


def read_tensor(reader: Reader, out: Tensor) -> Tensor:
    if out.numel() and as_bytes(out).data_ptr() != out.data_ptr():
        return out.copy_(read_tensor(reader, torch.empty(out.shape, dtype=out.dtype, device="cpu")))
    for stretch in _stretches(out):
        stretch.numpy().data[:] = reader.frame(len(stretch))
    return out
