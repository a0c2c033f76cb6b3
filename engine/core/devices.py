"""Which device a job runs on, and how small arrays get there."""

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import Device
from slidewise.engine.core.validation import check_choice


def usable_gpus(asked: Device = "auto") -> int:
    """How many GPUs the job may take. Asking for the CPU leaves CUDA untouched."""
    check_choice("device", asked, Device)
    gpus = torch.cuda.device_count() if asked != "cpu" and torch.cuda.is_available() else 0
    if asked == "cuda" and not gpus:
        raise SlidewiseError(f"--device cuda was asked for, but torch {torch.__version__} finds no usable GPU.")
    return gpus


def choose_device(asked: Device = "auto") -> torch.device:
    """The current GPU, or else the CPU."""
    return torch.device("cuda" if usable_gpus(asked) else "cpu")


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Through pinned memory, so that nothing waits for a GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
