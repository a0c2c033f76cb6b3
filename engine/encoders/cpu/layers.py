"""Convolutions and linear layers for one CPU core, with weights laid out once and activations fused.

Each takes the layer that it replaces, and `shape`, the shape of the input that its weights are laid out for.
"""

import math

import torch
from torch import Tensor, nn

from slidewise.kernels import linear as panels
from slidewise.kernels import onednn, winograd
from slidewise.kernels.vector_maths import LANES

MIN_WINOGRAD_PX = 12


class PackedConv(nn.Module):
    """A convolution with its ReLU, and the residual sum where one is given, in one pass over the output."""

    def __init__(
        self, conv: nn.Conv2d, shape: list[int], relu: bool = False, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.widths = (conv.in_channels, conv.out_channels)
        self.kernel = conv.kernel_size
        self.geometry = onednn.Geometry.of(conv)
        self.packed = onednn.pack_conv(conv.weight.detach().to(dtype), self.geometry, shape)
        self.bias = None if conv.bias is None else conv.bias.detach().to(dtype)
        self.activation: onednn.Activation = "relu" if relu else "none"

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return onednn.conv(x, self.packed, self.bias, self.geometry, self.activation)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """relu(residual + conv(x)), written over `residual`."""
        return onednn.conv_add_relu_(residual, x, self.packed, self.bias, self.geometry)

    def plain_weight(self) -> Tensor:
        """A copy of the weight, as the layer that this replaced had it."""
        return self.packed.to_dense()


class WinogradConv(nn.Module):
    """The same as a `PackedConv` with its ReLU, for 3x3 at stride 1, in a quarter of the multiplications."""

    activation: onednn.Activation = "relu"

    def __init__(self, conv: nn.Conv2d, shape: list[int]) -> None:
        super().__init__()
        self.into_blocks, self.out_of_blocks = winograd.transforms(conv.in_channels)
        batch, _, height, width = shape
        rows = math.ceil(height / winograd.STEP)
        columns = math.ceil(width / winograd.STEP)
        points = winograd.POINTS**2
        channels = points * conv.in_channels
        self.blocks_shape = (rows, columns, channels)

        # The 36 matrix products are one 1x1 convolution in 36 groups.
        products = nn.Conv2d(channels, channels, 1, groups=points, bias=False, device="meta")
        products.weight = nn.Parameter(winograd.transform_weights(conv.weight.detach()))
        self.products = PackedConv(products, [batch, channels, rows, columns])
        assert conv.bias is not None  # it holds the folded batch norm's
        self.bias = conv.bias.detach().numpy()
        self.widths = (conv.in_channels, conv.out_channels)
        self.kernel = conv.kernel_size
        self.geometry = onednn.Geometry.of(conv)
        self._weight = conv.weight.detach()

    def forward(self, x: Tensor) -> Tensor:
        return self._into(torch.empty_like(x, memory_format=torch.channels_last), x, add=False)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """relu(residual + conv(x)), which may be written over `residual`."""
        return self._into(residual.contiguous(memory_format=torch.channels_last), x, add=True)

    def plain_weight(self) -> Tensor:
        """The weight, as the layer that this replaced had it."""
        return self._weight

    def _into(self, out: Tensor, x: Tensor, add: bool) -> Tensor:
        blocks = torch.empty(len(x), *self.blocks_shape)
        self.into_blocks(x.permute(0, 2, 3, 1).contiguous().numpy(), blocks.numpy())
        products = self.products(blocks.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        self.out_of_blocks(products.numpy(), self.bias, out.permute(0, 2, 3, 1).numpy(), add)
        return out


def conv_with_relu(conv: nn.Conv2d, shape: list[int]) -> PackedConv | WinogradConv:
    """The faster form of `conv` and the ReLU after it, for inputs of this shape.

    On small maps, reading Winograd's fourfold weights takes longer than the multiplications that it saves.
    """
    plain_3x3 = conv.kernel_size == (3, 3) and conv.stride == conv.padding == conv.dilation == (1, 1)
    keeps_channels = conv.groups == 1 and conv.in_channels == conv.out_channels
    if plain_3x3 and keeps_channels and min(shape[2:]) >= MIN_WINOGRAD_PX:
        return WinogradConv(conv, shape)
    return PackedConv(conv, shape, relu=True)


class FusingLinear(nn.Module):
    """A linear layer that can take over the GELU or the residual sum after it.

    It takes any floating-point type. It gives float32, unless it has a GELU, whose result the next linear layer reads.
    """

    gelu: str | None = None  # that GELU's `approximate` argument, once it has been taken over

    def add_to(self, residual: Tensor, x: Tensor, scale: Tensor) -> Tensor:
        """residual + scale * self(x), written over `residual`, which is contiguous."""
        return residual.addcmul_(self(x), scale)


class PackedLinear(FusingLinear):
    """A linear layer through oneDNN, which is twice as fast as torch's default on AMD processors with AVX-512."""

    def __init__(self, linear: nn.Linear, shape: list[int], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype
        self.widths = (linear.in_features, linear.out_features)
        self.packed = onednn.pack_linear(linear.weight.detach().to(dtype), rows=math.prod(shape[:-1]))
        self.bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return onednn.linear(x.to(self.dtype).contiguous(), self.packed, self.bias, self.gelu)

    def plain_weight(self) -> Tensor:
        """A copy of the weight, as the layer that this replaced had it."""
        return self.packed.to_dense()


class PanelLinear(FusingLinear):
    """A linear layer through Slidewise's own kernel. LANES must divide the number of its outputs."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.widths = (linear.in_features, linear.out_features)
        self.packed = panels.pack(linear.weight.detach())
        bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias.detach()
        self.bias = bias.float().contiguous().numpy()

    def forward(self, x: Tensor) -> Tensor:
        y = panels.linear(x, self.packed, self.bias, with_gelu=self.gelu == "none")
        return nn.functional.gelu(y, approximate="tanh") if self.gelu == "tanh" else y

    def add_to(self, residual: Tensor, x: Tensor, scale: Tensor) -> Tensor:
        return panels.add_linear_(residual, x, self.packed, self.bias, scale)

    def plain_weight(self) -> Tensor:
        """A copy of the weight, as the layer that this replaced had it."""
        return torch.from_numpy(self.packed).mT.flatten(0, 1)


def float_linear(linear: nn.Linear, shape: list[int]) -> FusingLinear:
    """The faster float32 form of `linear` on this processor."""
    if torch.backends.cpu.get_cpu_capability() == "AVX2" and linear.out_features % LANES == 0:
        return PanelLinear(linear)
    return PackedLinear(linear, shape)
