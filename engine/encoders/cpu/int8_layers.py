"""Convolutions and linear layers in 8-bit integers, on oneDNN.

Weights have a scale for each output channel. Each input channel's range is shared between activations and weights
(SmoothQuant, Xiao et al. 2023), and the bias takes up the mean error of the rounded weights (Nagel et al. 2019).
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from slidewise.engine.encoders.cpu.calibration import Seen
from slidewise.engine.encoders.cpu.layers import FusingLinear
from slidewise.kernels.quantise import quantise_rows, restore_rows

onednn = torch.ops.onednn
QUIETEST = 0.05  # a channel counts as at least this share of the loudest, since real tissue may wake it


def integer_product(rows: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return onednn.qlinear_pointwise(rows, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")


@cache
def weight_bits() -> int:
    """Without VNNI, pairs of products are added in 16 bits, which 8-bit weights would overflow in silence."""
    rows, weights = torch.full((16, 64), 255, dtype=torch.uint8), torch.full((64, 64), 127, dtype=torch.int8)
    sums = integer_product(rows, onednn.qlinear_prepack(weights, None), torch.ones(64), torch.zeros(64).long())
    return 8 if (sums == 255 * 127 * 64).all() else 7


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(K, ...) -> the same in int8, and (K,) scales."""
    scales = weight.abs().flatten(1).amax(1).clamp(min=1e-20) / (2 ** (weight_bits() - 1) - 1)
    return (weight.flatten(1) / scales[:, None]).round().to(torch.int8).reshape(weight.shape), scales


def balance(reach: Tensor, weights: list[Tensor]) -> Tensor:
    """(C,): what to divide each channel by, so that it and the `weights` that read it have the same relative range."""
    strongest = torch.stack([w.abs().movedim(1, 0).flatten(1).amax(1) for w in weights]).amax(0)
    reach, strongest = (x.clamp(min=QUIETEST * float(x.max()) + 1e-12) for x in (reach, strongest))
    return (reach / strongest).sqrt()


class Int8Linear(FusingLinear):
    """Float32 in and out. Each token is rounded by its own range, so nothing clips and an outlier harms no other."""

    def __init__(self, linear: nn.Linear, seen: Seen) -> None:
        super().__init__()
        weight = linear.weight.detach()
        divisors = balance(seen.high - seen.low, [weight])
        integers, self.scales = round_weights(weight * divisors)
        self.packed, self.zeros = onednn.qlinear_prepack(integers, None), torch.zeros(len(weight), dtype=torch.long)
        self.centre, self.gain = seen.mean.numpy(), (1 / divisors).numpy()
        self.weight_sums, self.bias = (integers.sum(1) * self.scales).numpy(), linear(seen.mean).detach().numpy()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        integers, spans = torch.empty(rows.shape, dtype=torch.uint8), np.empty((len(rows), 2), np.float32)
        quantise_rows(rows.numpy(), self.centre, self.gain, integers.numpy(), spans)
        products = integer_product(integers, self.packed, self.scales, self.zeros)
        restore_rows(products.numpy(), spans, self.weight_sums, self.bias, self.activation[0] == "gelu")
        return products.view(*x.shape[:-1], -1)


class Int8Conv(nn.Module):
    """uint8 in and out, channels last. One level of channel c is worth `steps_in[c]`, or `steps_out[c]`."""

    def __init__(self, conv: nn.Conv2d, shape: list[int], mean_in: Tensor, steps_in: Tensor, steps_out: Tensor) -> None:
        super().__init__()
        assert conv.bias is not None  # its batch norm's
        weight = conv.weight.detach() * steps_in[:, None, None] / steps_out[:, None, None, None]
        integers, scales = round_weights(weight)
        drift = (integers * scales[:, None, None, None] - weight).sum((2, 3)) @ (mean_in / steps_in)
        geometry = (list(conv.stride), list(conv.padding), list(conv.dilation), 1)
        packed = onednn.qconv_prepack(integers, scales, 1.0, 0, *geometry, shape)
        self.weights = (packed, scales, torch.zeros(len(weight), dtype=torch.long))
        self.others = (conv.bias.detach() / steps_out - drift, *geometry, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        """With its ReLU, which is what uint8 does to a negative number."""
        return onednn.qconv_pointwise(x, 1.0, 0, *self.weights, *self.others, 0, None, "none", [], "")

    def signed(self, x: Tensor) -> Tensor:
        """In float32, without a ReLU."""
        return onednn.qconv_pointwise(x, 1.0, 0, *self.weights, *self.others, 0, torch.float32, "none", [], "")

    def add_to(self, residual: Tensor, x: Tensor, worth: float = 1.0) -> Tensor:
        """relu(worth * residual + conv(x)), written over `residual`, which is uint8 or float32."""
        dtype = torch.float32 if residual.is_floating_point() else None
        return onednn.qconv2d_pointwise.binary(
            x, 1.0, 0, *self.weights, residual, *self.others, 0, dtype, worth, 0, "sum", None, "relu", [], None
        )
