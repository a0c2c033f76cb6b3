"""Keep freed memory for the next step of a job, in a process that has allowed it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD = -1  # glibc's names
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
RECYCLING = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
# glibc raises its two thresholds as large blocks are freed, but never again once an option has been set. So they are
# left where that would end: at the defaults of 128 KiB, every later array would be faulted in anew.
AFTERWARDS = {M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20, M_MMAP_MAX: 65_536}

_allowed = False


def allow_memory_recycling() -> None:
    """Let `train`, `finetune` and `predict` tune this process's memory allocator, as the command line does.

    They then keep freed memory for their next step, which is faster on a CPU and takes more memory while they run.
    glibc cannot undo such tuning exactly, so they leave the allocator alone unless you call this.
    """
    global _allowed
    _allowed = True


@contextmanager
def recycled_memory() -> Iterator[None]:
    """Keep freed activations for the next step. glibc hands them back, and faulting them in takes half of a step."""
    if not _allowed or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in RECYCLING.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in AFTERWARDS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
