"""What this process may use of its machine."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def usable_cores() -> int:
    """Those that it may run on, within its container's limit. More threads than that would only be throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or "max" for no limit
        quota, period = map(int, CPU_LIMIT.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    """In bytes, within its container's limit."""
    total = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):
        total = min(total, int(MEMORY_LIMIT.read_text()))
    return total
