"""The compiled kernels of `kernels.c`, if installing found a C compiler. PyTorch gives the same bits without them."""

import ctypes
import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

_POINTER, _COUNT, _BITS, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_float
_SIGNATURES = {
    "encode": (_BITS, _POINTER, _POINTER, _FLOAT, _FLOAT),
    "add": (_BITS, _POINTER, _COUNT, _FLOAT),
    "squares": (_BITS, _POINTER, _POINTER),
    "value_squares": (_POINTER,),
    "block_sums": (_POINTER, _POINTER),
    "nesterov": (_POINTER, _POINTER, _POINTER, _FLOAT, _FLOAT),
}


def _load() -> ctypes.CDLL | None:
    """The library is named after its source, so a checkout never loads one that was built from another."""
    source = Path(__file__).with_suffix(".c")
    try:
        loaded = ctypes.CDLL(
            str(source.with_name(f"kernels-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"))
        )
    except OSError:
        return None
    for name, rest in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = (_POINTER, _COUNT, *rest), None
    return loaded


library = _load()


def serving(*tensors: Tensor) -> ctypes.CDLL | None:
    """The kernels, if they can work on these tensors. They trust their caller to get the sizes right."""
    for tensor in tensors:
        if not (tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()):
            return None
    return library


def pointers(targets: Sequence[bytes | int | None]) -> "ctypes.Array[ctypes.c_char_p]":
    """An array that points at bytes, without copying them, and at addresses."""
    return (ctypes.c_char_p * len(targets))(*targets)  # type: ignore[misc]
