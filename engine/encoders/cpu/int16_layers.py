"""The int16 forms of the float32 layers in layers.py. They take and give float32, and have the same methods."""

import math

import torch
from torch import Tensor, nn

from slidewise.engine.encoders.cpu.layers import FusingLinear, PackedConv, PackedLinear, PanelLinear, WinogradConv
from slidewise.kernels import int16
from slidewise.kernels.vector_maths import LANES

MIN_WIDTH = 64  # with fewer inputs or outputs, rounding takes as long as the products save


class Int16Conv(nn.Module):
    """A convolution of one group and no dilation, with its ReLU if it has one."""

    def __init__(self, conv: PackedConv | WinogradConv) -> None:
        super().__init__()
        self.packed = int16.pack(conv.plain_weight(), conv.bias)
        self.stride = tuple(conv.geometry.stride)
        self.padding = tuple(conv.geometry.padding)
        self.activation = int16.RELU if conv.activation == "relu" else int16.NONE

    def forward(self, x: Tensor) -> Tensor:
        return self._convolve(x, self.activation, None)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """relu(residual + conv(x)), which may be written over `residual`."""
        if self.packed.outputs % LANES:
            return self._convolve(x, int16.NONE, None).add_(residual).relu_()
        return self._convolve(x, int16.RELU, residual.permute(0, 2, 3, 1).contiguous())

    def _convolve(self, x: Tensor, activation: int, residual: Tensor | None) -> Tensor:
        y = int16.convolve(x.permute(0, 2, 3, 1), self.packed, self.stride, self.padding, activation, residual)
        return y.permute(0, 3, 1, 2)


class Int16Linear(FusingLinear):
    """A linear layer, with its GELU if it has taken one over."""

    def __init__(self, linear: PackedLinear | PanelLinear) -> None:
        super().__init__()
        self.packed = int16.pack(linear.plain_weight()[..., None, None], linear.bias)
        self.gelu = linear.gelu

    def forward(self, x: Tensor) -> Tensor:
        activation = int16.GELU if self.gelu == "none" else int16.NONE
        y = int16.convolve(_as_image(x), self.packed, activation=activation).view(*x.shape[:-1], self.packed.outputs)
        return nn.functional.gelu(y, approximate="tanh") if self.gelu == "tanh" else y

    def add_to(self, residual: Tensor, x: Tensor, scale: Tensor) -> Tensor:
        if self.packed.outputs % LANES or not residual.is_contiguous():
            return super().add_to(residual, x, scale)
        int16.convolve(_as_image(x), self.packed, residual=_as_image(residual), scale=scale)
        return residual


def _as_image(tokens: Tensor) -> Tensor:
    """(..., C) -> (1, 1, tokens, C)."""
    return torch.atleast_2d(tokens).flatten(0, -2)[None, None]


def in_int16(layer: nn.Module) -> nn.Module | None:
    """The int16 form of a float32 layer, if it has one that is faster."""
    if not isinstance(layer, PackedConv | WinogradConv | PackedLinear | PanelLinear) or min(layer.widths) < MIN_WIDTH:
        return None
    if isinstance(layer, PackedLinear | PanelLinear):
        return Int16Linear(layer) if layer.widths[0] <= int16.MAX_INPUTS else None
    is_dense = layer.geometry.groups == 1 and layer.geometry.dilation == [1, 1]
    inputs = layer.widths[0] * math.prod(layer.kernel)
    return Int16Conv(layer) if is_dense and inputs <= int16.MAX_INPUTS else None
