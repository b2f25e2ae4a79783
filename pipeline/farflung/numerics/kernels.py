"""The compiled kernels of `kernels.c`, if installing found a C compiler. PyTorch gives the same bits without them."""

import ctypes
import hashlib
from pathlib import Path

from torch import Tensor

_POINTER, _COUNT, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
_SIGNATURES = {
    "encode": (_POINTER, _POINTER),
    "add": (_POINTER, _POINTER, _POINTER, _FLOAT),
    "squares": (_POINTER, _POINTER),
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


def run(name: str, first: Tensor, count: int, *rest: Tensor | float | None) -> bool:
    """Run a kernel if there is one for these tensors, whose types and sizes are the caller's to get right."""
    if library is None:
        return False
    arguments: list[int | float | None] = []
    for argument in (first, count, *rest):
        if not isinstance(argument, Tensor):
            arguments.append(argument)
        elif argument.is_cpu and argument.is_contiguous():
            arguments.append(argument.data_ptr())
        else:
            return False
    getattr(library, name)(*arguments)
    return True
