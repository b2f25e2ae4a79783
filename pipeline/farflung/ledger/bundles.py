"""Storing tensors exactly, in parts small enough to hold in memory one at a time."""

import io
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from farflung.ledger.ledger import Ledger
from farflung.numerics.tensor_frames import read_tensor, write_tensor
from farflung.numerics.values import named_dtype
from farflung.schema.errors import CorruptError
from farflung.schema.frames import Reader, Writer, size_limit
from farflung.schema.layout import Piece
from farflung.schema.records import Bundle, Part, Shaped


def nbytes(tensor: Shaped) -> int:
    return math.prod(tensor.shape) * named_dtype(tensor.dtype).itemsize


def plan_parts(tensors: Sequence[Shaped], part_bytes: int) -> list[tuple[Piece, ...]]:
    parts: list[list[Piece]] = []
    room = 0
    for index, tensor in enumerate(tensors):
        itemsize, start, numel = named_dtype(tensor.dtype).itemsize, 0, math.prod(tensor.shape)
        while start < numel:
            if room < itemsize:
                parts.append([])
                room = max(part_bytes, itemsize)
            stop = min(numel, start + room // itemsize)
            parts[-1].append(Piece(tensor=index, start=start, stop=stop))
            start, room = stop, room - (stop - start) * itemsize
    return [tuple(part) for part in parts]


def _planes(flat: Tensor, split: bool) -> Sequence[Tensor]:
    return flat.view(torch.uint8).view(-1, 2).unbind(1) if split and flat.itemsize == 2 else [flat]


def encode_part(flats: Sequence[Tensor], split: bool = False) -> bytes:
    """With `split`, values of two bytes are compressed, the low bytes apart from the high ones."""
    file = io.BytesIO()
    writer = Writer(file, "tensors", split=split)
    for flat in flats:
        for plane in _planes(flat, split):
            write_tensor(writer, plane, compress=plane is not flat)
    return file.getvalue()


def read_part(ledger: Ledger, bundle: Bundle, part: Part, payload: bytes | None = None) -> list[Tensor]:
    """A flat tensor for each piece. The caller has checked the bundle's shapes against its model."""
    flats = []
    for piece in part.pieces:
        tensor = bundle.tensors[piece.tensor] if piece.tensor < len(bundle.tensors) else None
        if tensor is None or not piece.start < piece.stop <= math.prod(tensor.shape):
            raise CorruptError(f"the record of {part.ref.key} names a piece that lies outside its tensor")
        flats.append(torch.empty(piece.numel, dtype=named_dtype(tensor.dtype), device="cpu"))
    payload = payload or ledger.get(part.ref, size_limit(sum(flat.nbytes for flat in flats), len(flats)))
    reader = Reader(io.BytesIO(payload), "tensors")
    for flat in flats:
        for plane in _planes(flat, reader.header.get("split") is True):
            read_tensor(reader, plane)
    reader.end()
    return flats
