"""A device's clock and memory. On the CPU the clock is the host's, and there is no such memory."""

import gc
import time

import torch


class Mark:
    """The moment when the device's stream reaches this point. Making one does not wait for the device."""

    def __init__(self, device: str) -> None:
        self._host_s = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device == "cuda" else None
        if self._event is not None:
            self._event.record()

    def seconds_since(self, earlier: "Mark") -> float:
        if self._event is None:
            return self._host_s - earlier._host_s
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


def peak_bytes(device: str) -> int:
    """The most that tensors have taken on the device since the last call."""
    if device != "cuda":
        return 0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def pinned_bytes(device: str) -> int:
    """The larger of two counts, since each misses some.

    PyTorch's allocator knows what it rounds up and caches, but not memory that was pinned by registering it.
    """
    if device != "cuda":
        return 0
    pinned = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.is_cpu and t.is_pinned())
    in_tensors = sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in pinned}.values())
    statistics = getattr(torch.cuda, "host_memory_stats", dict)()  # from PyTorch 2.7
    return max(in_tensors, statistics.get("allocated_bytes.peak", 0), statistics.get("reserved_bytes.peak", 0))
