"""Memory for a fragment's flat vectors."""

import ctypes
import mmap
import sys
import tempfile
from contextlib import suppress

import torch
from torch import Tensor

MAPPED_BYTES = 1 << 20
_MADV_WIPEONFORK = 18


def zeros(numel: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A large vector gets pages of its own, which go back to the system with it.

    The C allocator would keep them, in a pool for each thread that ever made one. Huge pages make up for the faults.
    """
    if numel * dtype.itemsize < MAPPED_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(numel, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel that was built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def on_disk(vector: Tensor) -> Tensor:
    """A copy in a temporary file without a name. It is written out first, so a full disk raises `OSError` here."""
    with tempfile.TemporaryFile() as file:
        file.write(vector.view(torch.uint8).numpy().data)
        file.flush()
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=vector.dtype)


def hide_from_forks(vector: Tensor) -> None:
    """A fork copies pinned pages at once, into each of a DataLoader's workers. With this, a worker sees zeros there."""
    if sys.platform == "linux":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(vector.data_ptr()), ctypes.c_size_t(vector.nbytes), _MADV_WIPEONFORK)
