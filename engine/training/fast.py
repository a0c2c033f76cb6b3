"""Make a training step quick on a CPU, without changing what it computes."""

import torch
from torch import Tensor, nn

from slidewise.kernels import stacks, winograd_training
from slidewise.kernels.products import Dense


def _suits_kernels(maps: Tensor) -> bool:
    """Whether these are real float32 maps on a CPU. A trace or a compiler could not see what Numba does to them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    return type(maps) is Tensor and maps.is_cpu and maps.dtype == torch.float32 and maps.ndim == 4 and maps.numel() > 0


class WinogradConv2d(nn.Conv2d):
    """A 3x3 `nn.Conv2d` that takes fewer multiplications, on the maps where that is faster."""

    @staticmethod
    def can_replace(conv: nn.Conv2d) -> bool:
        """Whether the kernels compute this layer. Stride 2 saves less, which repays the transforms in wide layers."""
        pays = conv.stride == (1, 1) or (conv.stride == (2, 2) and conv.in_channels >= 128)
        plain = conv.kernel_size == (3, 3) and conv.padding == conv.dilation == (1, 1) and conv.padding_mode == "zeros"
        whole_vectors = conv.in_channels % winograd_training.LANES == conv.out_channels % winograd_training.LANES == 0
        return pays and plain and whole_vectors and conv.groups == 1

    def forward(self, input: Tensor) -> Tensor:
        if not _suits_kernels(input) or input.shape[1] != self.in_channels or input.dtype != self.weight.dtype:
            return super().forward(input)
        images, _, height, width = input.shape
        step = winograd_training.best_step(images, height, width, self.stride[0])
        if step is None:
            return super().forward(input)
        output = winograd_training.Convolution.apply(input, self.weight, self.stride[0], step)
        return output if self.bias is None else output.add_(self.bias[:, None, None])


def accelerate(module: nn.Module) -> None:
    """In place, and with the same `state_dict`. Feed it channels-last images, inside `recycled_memory`."""
    module.to(memory_format=torch.channels_last)
    if not all(parameter.is_cpu for parameter in module.parameters()):
        return
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Dense
        elif type(layer) is nn.Conv2d and stacks.OPENMP_PARALLEL and WinogradConv2d.can_replace(layer):
            layer.__class__ = WinogradConv2d
