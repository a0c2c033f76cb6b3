"""Which device a job runs on, and how small arrays get there."""

import ctypes
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import Device
from slidewise.engine.core.validation import check_choice
from slidewise.kernels.arrays import NUMPY, ArrayDevice

if TYPE_CHECKING:
    import torch


def usable_gpus(asked: Device = "auto") -> int:
    """How many GPUs the job may take. Asking for the CPU leaves CUDA untouched."""
    import torch

    check_choice("device", asked, Device)
    gpus = torch.cuda.device_count() if asked != "cpu" and torch.cuda.is_available() else 0
    if asked == "cuda" and not gpus:
        raise SlidewiseError(f"--device cuda was asked for, but torch {torch.__version__} finds no usable GPU.")
    return gpus


def choose_device(asked: Device = "auto") -> "torch.device":
    """The current GPU, or else the CPU."""
    import torch

    return torch.device("cuda" if usable_gpus(asked) else "cpu")


def choose_array_device(asked: Device = "auto") -> ArrayDevice:
    """The same for work that NumPy can do on the CPU. Where there can be no GPU, torch is not imported."""
    if asked == "cpu" or (asked == "auto" and not _may_have_gpu()):
        return NUMPY
    device = choose_device(asked)
    return NUMPY if device.type == "cpu" else device


def _may_have_gpu() -> bool:
    """Whether it is worth asking torch: it is loaded anyway, or AMD's driver or NVIDIA's is there."""
    if "torch" in sys.modules or Path("/dev/kfd").exists():
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def to_device(values: np.ndarray, device: "torch.device") -> "torch.Tensor":
    """Through pinned memory, so that nothing waits for a GPU."""
    import torch

    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
