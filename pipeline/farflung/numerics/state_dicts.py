"""State dicts as msgpack. Reading one builds plain data and tensors, and never runs code."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import msgpack
import numpy as np
import torch
from torch import Tensor

from farflung.numerics.tensor_frames import as_bytes
from farflung.numerics.values import dtype_name, named_dtype
from farflung.schema.errors import CorruptError


class _Kind(IntEnum):
    TUPLE, SET, COUNTER, DEQUE, INTEGER, TENSOR, ARRAY, DTYPE = range(1, 9)


def pack_tree(tree: Any) -> bytes:
    """Raises `TypeError`, naming the type, for what cannot be stored."""
    return bytes(msgpack.packb(tree, default=_lower, strict_types=True))


def _tagged(kind: _Kind, content: Any) -> Any:
    return msgpack.ExtType(kind, pack_tree(content))


def _lower(value: Any) -> Any:
    match value:
        case Tensor() if not hasattr(value, "device_mesh") and value.layout == torch.strided:
            data = as_bytes(value.detach().cpu().clone(memory_format=torch.contiguous_format)).numpy().tobytes()
            return _tagged(_Kind.TENSOR, [dtype_name(value.dtype), list(value.shape), data])
        case np.ndarray() if value.dtype.kind in "biufc":
            return _tagged(_Kind.ARRAY, [value.dtype.str, list(value.shape), value.tobytes()])
        case np.generic():
            return value.item()
        case torch.dtype():
            return _tagged(_Kind.DTYPE, dtype_name(value))
        case Counter():
            return _tagged(_Kind.COUNTER, dict(value))
        case Mapping():
            return dict(value)
        case tuple():
            return _tagged(_Kind.TUPLE, list(value))
        case set() | frozenset():
            return _tagged(_Kind.SET, list(value))
        case deque():
            return _tagged(_Kind.DEQUE, [list(value), value.maxlen])
        case int():  # beyond 64 bits, as in NumPy's generators
            return _tagged(_Kind.INTEGER, hex(value))
    raise TypeError(f"a {type(value).__name__} cannot be stored without pickle")


def unpack_tree(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, ext_hook=_raise, strict_map_key=False)
    except (ValueError, TypeError, RuntimeError, OverflowError, msgpack.UnpackException) as error:
        raise CorruptError("a saved state cannot be read") from error


def _raise(kind: int, data: bytes) -> Any:
    content = unpack_tree(data)
    match _Kind(kind):
        case _Kind.TENSOR:
            dtype, shape, raw = named_dtype(content[0]), content[1], content[2]
            if math.prod(shape) * dtype.itemsize != len(raw):
                raise ValueError("a tensor's size is not its shape's")
            return torch.frombuffer(bytearray(raw), dtype=dtype).view(shape) if raw else torch.empty(shape, dtype=dtype)
        case _Kind.ARRAY:
            return np.frombuffer(content[2], dtype=content[0]).reshape(content[1]).copy()
        case _Kind.DTYPE:
            return named_dtype(content)
        case _Kind.COUNTER:
            return Counter(content)
        case _Kind.TUPLE:
            return tuple(content)
        case _Kind.SET:
            return set(content)
        case _Kind.DEQUE:
            return deque(*content)
        case _Kind.INTEGER:
            return int(content, 16)
