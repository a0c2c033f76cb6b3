"""Make a training step quick on a CPU, without changing what it computes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from slidewise.kernels.products import Dense

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's names, and its defaults below
USUAL = {M_TRIM_THRESHOLD: 128 << 10, M_MMAP_MAX: 65_536}
RECYCLING = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}


@contextmanager
def recycled_memory() -> Iterator[None]:
    """Keep freed activations for the next step. glibc hands them back, and faulting them in takes half of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in RECYCLING.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)


def accelerate(module: nn.Module) -> None:
    """In place, and with the same `state_dict`. Feed it channels-last images, inside `recycled_memory`."""
    module.to(memory_format=torch.channels_last)
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.device.type == "cpu":
            layer.__class__ = Dense
