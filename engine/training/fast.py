"""Make a training step quick on a CPU, without changing what it computes."""

import torch
from torch import nn

from slidewise.kernels.products import Dense


def accelerate(module: nn.Module) -> None:
    """In place, and with the same `state_dict`. Feed it channels-last images, inside `recycled_memory`."""
    module.to(memory_format=torch.channels_last)
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.device.type == "cpu":
            layer.__class__ = Dense
