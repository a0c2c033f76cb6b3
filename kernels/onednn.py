"""Every private torch operator that Slidewise calls. They run oneDNN's kernels on a CPU.

They let weights be laid out once and activations be fused, which torch's public operators do not. But torch may
rename or change them in any release. So, once in each process, `is_usable` and `int8_problem` try them on small
inputs and compare them with the public operators. Call one of the two before anything else in this module. Where the
trial fails, float32 work falls back to the public operators with a warning, and the lossy precisions, which
have no public equivalent, are refused.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["none", "relu", "gelu"]
Comparisons = Iterator[tuple[Tensor, Tensor]]  # a private operator's result, and the public operators'


class Geometry(NamedTuple):
    """How a convolution moves over its input."""

    padding: list[int]
    stride: list[int]
    dilation: list[int]
    groups: int

    @classmethod
    def of(cls, conv: nn.Conv2d) -> "Geometry":
        """The geometry of a layer whose padding is given in pixels."""
        return cls(list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)  # type: ignore[arg-type]


def pack_conv(weight: Tensor, geometry: Geometry, input_shape: list[int]) -> Tensor:
    """Lay out a convolution's weight for inputs of about this shape. Other batch sizes work too."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


def conv(x: Tensor, packed: Tensor, bias: Tensor | None, geometry: Geometry, activation: Activation) -> Tensor:
    """activation(conv(x)), for a channels-last `x`."""
    return torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *geometry, activation, [], "")


def conv_add_relu_(residual: Tensor, x: Tensor, packed: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """relu(residual + conv(x)), written over `residual`."""
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        residual, x, packed, bias, *geometry, "add", None, "relu", [], None
    )


def pack_linear(weight: Tensor, rows: int) -> Tensor:
    """Lay out a linear layer's weight for inputs of about so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: str | None = None) -> Tensor:
    """x @ weight.T + bias, with a packed or a plain weight.

    If `gelu` is given, a GELU follows, and `gelu` is its `approximate` argument: "none" or "tanh".
    """
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu" if gelu else "none", [], gelu or "")


class Int8Weight(NamedTuple):
    """A weight in 8-bit integers, laid out for oneDNN, with the scale and zero point of each output channel."""

    packed: Tensor
    scales: Tensor
    zero_points: Tensor


# The scale and zero point of every uint8 input and output: the callers fold theirs into the weights.
_UNSCALED = (1.0, 0)
_NO_ACTIVATION: tuple[str, list, str] = ("none", [], "")


def pack_int8_linear(integers: Tensor, scales: Tensor) -> Int8Weight:
    """Lay out a (K, C) int8 weight, whose row k is worth `scales[k]` a level."""
    zero_points = torch.zeros_like(scales, dtype=torch.long)
    return Int8Weight(torch.ops.onednn.qlinear_prepack(integers, None), scales, zero_points)


def int8_linear(x: Tensor, weight: Int8Weight) -> Tensor:
    """(N, C) uint8 -> (N, K) float32."""
    return torch.ops.onednn.qlinear_pointwise(x, *_UNSCALED, *weight, None, *_UNSCALED, torch.float32, *_NO_ACTIVATION)


def pack_int8_conv(integers: Tensor, scales: Tensor, geometry: Geometry, input_shape: list[int]) -> Int8Weight:
    """Lay out a (K, C, H, W) int8 weight, whose filter k is worth `scales[k]` a level."""
    packed = torch.ops.onednn.qconv_prepack(integers, scales, *_UNSCALED, *_stride_first(geometry), input_shape)
    return Int8Weight(packed, scales, torch.zeros_like(scales, dtype=torch.long))


def int8_conv(x: Tensor, weight: Int8Weight, bias: Tensor, geometry: Geometry, as_float: bool = False) -> Tensor:
    """Convolve channels-last uint8. The result is float32 if `as_float`, and otherwise uint8, clamped at zero."""
    dtype = torch.float32 if as_float else None
    return torch.ops.onednn.qconv_pointwise(
        x, *_UNSCALED, *weight, bias, *_stride_first(geometry), *_UNSCALED, dtype, *_NO_ACTIVATION
    )


def int8_conv_add_relu_(
    residual: Tensor, residual_scale: float, x: Tensor, weight: Int8Weight, bias: Tensor, geometry: Geometry
) -> Tensor:
    """relu(residual_scale * residual + conv(x)), written over `residual`, which is uint8 or float32."""
    dtype = torch.float32 if residual.is_floating_point() else None
    then: tuple = (residual_scale, 0, "sum", None, "relu", [], None)
    return torch.ops.onednn.qconv2d_pointwise.binary(
        x, *_UNSCALED, *weight, residual, bias, *_stride_first(geometry), *_UNSCALED, dtype, *then
    )


def _stride_first(geometry: Geometry) -> tuple[list[int], list[int], list[int], int]:
    """The int8 operators take these in another order than the float ones."""
    return geometry.stride, geometry.padding, geometry.dilation, geometry.groups


def has_bfloat16() -> bool:
    """Whether the processor multiplies in bfloat16. Others with AVX-512 emulate it, more slowly than float32."""
    try:
        return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    except (AttributeError, RuntimeError):
        return False


@cache
def is_usable() -> bool:
    """Whether the float operators may be called. If torch has oneDNN and they may not, a warning says why."""
    problem = float_problem()
    if problem and torch.backends.mkldnn.is_available():
        message = f"Slidewise is using torch's public operators, which are as exact but slower: {problem}."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return problem is None


@cache
def float_problem() -> str | None:
    """Why the float operators cannot be used, or None."""
    return _problem_with(_compare_float_operators)


@cache
def int8_problem() -> str | None:
    """Why the int8 operators, or the float ones that they work beside, cannot be used; or None."""
    return float_problem() or _problem_with(_compare_int8_operators)


def _problem_with(compare: Callable[[], Comparisons]) -> str | None:
    if not torch.backends.mkldnn.is_available():
        return "this build of torch has no oneDNN"
    operators = f"the private oneDNN operators of torch {torch.__version__}"
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for found, expected in compare():
                if found.shape != expected.shape or not torch.allclose(found.float(), expected, atol=1e-3):
                    return f"{operators} give other results than its public ones"
    except (AttributeError, RuntimeError, TypeError) as error:
        first_line = str(error).partition("\n")[0].rstrip(".")
        return f"{operators} are missing or have changed ({first_line})"
    return None


# Its padding, stride and dilation differ, so that a change in the order of those arguments is noticed.
_TRIAL = Geometry(padding=[3, 3], stride=[2, 2], dilation=[1, 1], groups=1)


def _small_integers(low: int, high: int, *shape: int) -> Tensor:
    """Float32 values with which every precision is exact. Images are channels-last."""
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randint(low, high + 1, shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def _trial_conv() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An input, a weight, a bias, and their convolution."""
    x = _small_integers(0, 2, 1, 8, 5, 5)
    weight = _small_integers(-1, 1, 8, 8, 3, 3)
    bias = _small_integers(-2, 2, 8)
    return x, weight, bias, functional.conv2d(x, weight, bias, _TRIAL.stride, _TRIAL.padding, _TRIAL.dilation)


def _compare_float_operators() -> Comparisons:
    x, weight, bias, expected = _trial_conv()
    packed = pack_conv(weight, _TRIAL, list(x.shape))
    yield conv(x, packed, bias, _TRIAL, "relu"), expected.relu()
    yield conv_add_relu_(torch.ones_like(expected), x, packed, bias, _TRIAL), (expected + 1).relu()

    rows = _small_integers(-2, 2, 3, 16)
    weight = _small_integers(-1, 1, 8, 16)
    yield linear(rows, weight), rows @ weight.T
    yield linear(rows, pack_linear(weight, len(rows)), bias, gelu="none"), functional.gelu(rows @ weight.T + bias)


def _compare_int8_operators() -> Comparisons:
    x, weight, bias, expected = _trial_conv()
    scales = torch.ones_like(bias)
    packed = pack_int8_conv(weight.char(), scales, _TRIAL, list(x.shape))
    yield int8_conv(x.byte(), packed, bias, _TRIAL), expected.relu()
    yield int8_conv(x.byte(), packed, bias, _TRIAL, as_float=True), expected
    residual = torch.ones_like(expected).byte()
    yield int8_conv_add_relu_(residual, 2.0, x.byte(), packed, bias, _TRIAL), (expected + 2).relu()

    rows = _small_integers(0, 2, 3, 16)
    weight = _small_integers(-1, 1, 8, 16)
    yield int8_linear(rows.byte(), pack_int8_linear(weight.char(), scales)), rows @ weight.T
