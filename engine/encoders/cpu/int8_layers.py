"""Convolutions and linear layers in 8-bit integers, on oneDNN.

Weights have a scale for each output channel. Each input channel's range is shared between activations and weights
(SmoothQuant, Xiao et al. 2023), and the bias takes up the mean error of the rounded weights (Nagel et al. 2019).
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from slidewise.engine.encoders.cpu.calibration import ChannelStatistics
from slidewise.engine.encoders.cpu.layers import FusingLinear
from slidewise.kernels import onednn
from slidewise.kernels.quantise import quantise_rows, restore_rows

# A channel's range counts as at least this share of the widest, since real tissue may drive it further.
MIN_RELATIVE_RANGE = 0.05


@cache
def weight_bits() -> int:
    """8, or 7 on a processor without VNNI, which adds pairs of products in 16 bits and would overflow in silence."""
    rows = torch.full((16, 64), 255, dtype=torch.uint8)
    weight = onednn.pack_int8_linear(torch.full((64, 64), 127, dtype=torch.int8), torch.ones(64))
    return 8 if (onednn.int8_linear(rows, weight) == 255 * 127 * 64).all() else 7


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(K, ...) -> the same in int8, and (K,) scales."""
    largest_integer = 2 ** (weight_bits() - 1) - 1
    scales = weight.abs().flatten(1).amax(1).clamp(min=1e-20) / largest_integer
    integers = (weight.flatten(1) / scales[:, None]).round().to(torch.int8)
    return integers.reshape(weight.shape), scales


def smoothing_factors(input_range: Tensor, weights: list[Tensor]) -> Tensor:
    """(C,): what to divide each channel by, so that it and the `weights` that read it have the same relative range."""
    largest_weights = [weight.abs().movedim(1, 0).flatten(1).amax(1) for weight in weights]
    weight_range = torch.stack(largest_weights).amax(0)
    return (_with_floor(input_range) / _with_floor(weight_range)).sqrt()


def _with_floor(ranges: Tensor) -> Tensor:
    return ranges.clamp(min=MIN_RELATIVE_RANGE * float(ranges.max()) + 1e-12)


class Int8Linear(FusingLinear):
    """Float32 in and out. Each token is rounded by its own range, so nothing clips and an outlier harms no other."""

    def __init__(self, linear: nn.Linear, inputs: ChannelStatistics) -> None:
        super().__init__()
        weight = linear.weight.detach()
        divisors = smoothing_factors(inputs.high - inputs.low, [weight])
        integers, scales = round_weights(weight * divisors)
        self.weight = onednn.pack_int8_linear(integers, scales)
        self.weight_sums = (integers.sum(1) * scales).numpy()
        self.centre = inputs.mean.numpy()
        self.gain = (1 / divisors).numpy()
        self.bias = linear(inputs.mean).detach().numpy()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).float().contiguous()
        integers = torch.empty(rows.shape, dtype=torch.uint8)
        spans = np.empty((len(rows), 2), np.float32)
        quantise_rows(rows.numpy(), self.centre, self.gain, integers.numpy(), spans)
        products = onednn.int8_linear(integers, self.weight)
        restore_rows(products.numpy(), spans, self.weight_sums, self.bias, self.gelu is not None)
        return products.view(*x.shape[:-1], -1)


class Int8Conv(nn.Module):
    """uint8 in and out, channels last. One level of channel c is worth `steps_in[c]`, or `steps_out[c]`."""

    def __init__(self, conv: nn.Conv2d, shape: list[int], mean_in: Tensor, steps_in: Tensor, steps_out: Tensor) -> None:
        super().__init__()
        assert conv.bias is not None  # it holds the folded batch norm's
        weight = conv.weight.detach() * steps_in[:, None, None] / steps_out[:, None, None, None]
        integers, scales = round_weights(weight)
        rounding_error = integers * scales[:, None, None, None] - weight
        mean_error = rounding_error.sum((2, 3)) @ (mean_in / steps_in)
        self.geometry = onednn.Geometry.of(conv)
        self.weight = onednn.pack_int8_conv(integers, scales, self.geometry, shape)
        self.bias = conv.bias.detach() / steps_out - mean_error

    def forward(self, x: Tensor) -> Tensor:
        """With its ReLU, which is what uint8 does to a negative number."""
        return onednn.int8_conv(x, self.weight, self.bias, self.geometry)

    def signed(self, x: Tensor) -> Tensor:
        """In float32, without a ReLU."""
        return onednn.int8_conv(x, self.weight, self.bias, self.geometry, as_float=True)

    def add_to(self, residual: Tensor, x: Tensor, residual_scale: float = 1.0) -> Tensor:
        """relu(residual_scale * residual + conv(x)), written over `residual`, which is uint8 or float32."""
        return onednn.int8_conv_add_relu_(residual, residual_scale, x, self.weight, self.bias, self.geometry)
