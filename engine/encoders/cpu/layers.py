"""Convolutions and linear layers for one CPU core, with weights laid out once and activations fused."""

import torch
from torch import Tensor, nn

from slidewise.kernels import winograd

onednn = torch.ops.mkldnn
MIN_WINOGRAD_PX = 12


class PackedConv(nn.Module):
    """A convolution with its ReLU, and the residual sum where one is given, in one pass over the output."""

    def __init__(
        self, conv: nn.Conv2d, shape: list[int], relu: bool = False, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        self.packed = onednn._reorder_convolution_weight(conv.weight.detach().to(dtype), *self.geometry, shape)
        self.bias = None if conv.bias is None else conv.bias.detach().to(dtype)
        self.activation = "relu" if relu else "none"

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return onednn._convolution_pointwise(x, self.packed, self.bias, *self.geometry, self.activation, [], "")

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """relu(residual + conv(x)), written over `residual`."""
        return onednn._convolution_pointwise_.binary(
            residual, x, self.packed, self.bias, *self.geometry, "add", None, "relu", [], None
        )


class WinogradConv(nn.Module):
    """The same as a `PackedConv` with its ReLU, for 3x3 at stride 1, in a quarter of the multiplications."""

    def __init__(self, conv: nn.Conv2d, shape: list[int]) -> None:
        super().__init__()
        self.into_blocks, self.out_of_blocks = winograd.transforms(conv.in_channels)
        self.blocks = (*(-(-side // winograd.STEP) for side in shape[2:]), winograd.POINTS**2 * conv.in_channels)
        products = nn.Conv2d(self.blocks[2], self.blocks[2], 1, groups=winograd.POINTS**2, bias=False, device="meta")
        products.weight = nn.Parameter(winograd.transform_weights(conv.weight.detach()))
        self.products = PackedConv(products, [shape[0], self.blocks[2], *self.blocks[:2]])
        assert conv.bias is not None  # its batch norm's
        self.bias = conv.bias.detach().numpy()

    def forward(self, x: Tensor) -> Tensor:
        return self._into(torch.empty_like(x, memory_format=torch.channels_last), x, add=False)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self._into(residual.contiguous(memory_format=torch.channels_last), x, add=True)

    def _into(self, out: Tensor, x: Tensor, add: bool) -> Tensor:
        blocks = torch.empty(len(x), *self.blocks)
        self.into_blocks(x.permute(0, 2, 3, 1).contiguous().numpy(), blocks.numpy())
        products = self.products(blocks.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        self.out_of_blocks(products.numpy(), self.bias, out.permute(0, 2, 3, 1).numpy(), add)
        return out


def conv_with_relu(conv: nn.Conv2d, shape: list[int]) -> PackedConv | WinogradConv:
    """On smaller maps, reading Winograd's fourfold weights takes longer than the multiplications that it saves."""
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    suits = geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.in_channels == conv.out_channels
    return (
        WinogradConv(conv, shape) if suits and min(shape[2:]) >= MIN_WINOGRAD_PX else PackedConv(conv, shape, relu=True)
    )


class FusingLinear(nn.Module):
    """A linear layer that can take over the GELU after it."""

    activation: tuple[str, list, str] = ("none", [], "")


class PackedLinear(FusingLinear):
    """A linear layer through oneDNN, which is twice as fast as torch's default on AMD processors."""

    def __init__(self, linear: nn.Linear, shape: list[int], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.packed = onednn._reorder_linear_weight(linear.weight.detach().to(dtype), torch.Size(shape[:-1]).numel())
        self.bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return onednn._linear_pointwise(x.contiguous(), self.packed, self.bias, *self.activation)
