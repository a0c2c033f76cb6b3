"""Convolutions and linear layers on one core, float32 in and out, that multiply in 16-bit integers.

A processor multiplies int16 twice as fast as float32, as it does bfloat16, but with an error about ten times smaller.
Each row of the input and of the weight is scaled to a fixed length before it is rounded. By the Cauchy-Schwarz
inequality no sum can then overflow int32, whatever the input: nothing is clipped, and no range need be calibrated.
Each row's result depends on that row alone, bit for bit.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import float32, njit, uint64
from torch import Tensor
from torch.nn import functional

from slidewise.kernels.activations import gelu
from slidewise.kernels.int16_maths import COLUMNS, ROWS, multiply_panel, store_rounded
from slidewise.kernels.vector_maths import (
    FEATURES,
    LANES,
    Vector,
    broadcast,
    first_lane,
    load,
    maximum,
    store,
    total,
    zeros,
)

# The product of the two lengths is 3% under 2 ** 31, which leaves room for the rounding of rows of up to MAX_INPUTS.
INPUT_LENGTH = 32_000
WEIGHT_LENGTH = 65_000
LARGEST = 32_767
MAX_INPUTS = 1 << 20
TINY = float32(1e-30)  # added to a squared length, so that a row of zeros has a scale
CACHED_BYTES = 192 << 10  # of the rounded rows, and again of the weights: together they fit a small L2 cache

NONE, RELU, GELU = range(3)  # the activations


class Weight(NamedTuple):
    """A layer in int16. Its outputs are padded to whole panels."""

    panels: np.ndarray  # (panels, inputs / 2, COLUMNS, 2) int16
    steps: np.ndarray  # for each output, what one level of its weights is worth
    bias: np.ndarray
    outputs: int
    kernel: tuple[int, int]
    channels: int


def is_faster() -> bool:
    """Whether this processor multiplies int16 faster than float32. AVX-512 does so only with its VNNI instructions."""
    return "+avx512vnni" in FEATURES if "+avx512f" in FEATURES else "+avx2" in FEATURES


def pack(weight: Tensor, bias: Tensor | np.ndarray | None) -> Weight:
    """Round and lay out a convolution's (K, C, H, W) weight. A linear layer's has H = W = 1. C is LANES or more."""
    outputs, channels, height, width = weight.shape
    rows = weight.detach().float().permute(0, 2, 3, 1).reshape(outputs, -1).contiguous()
    if channels < LANES or rows.shape[1] > MAX_INPUTS:
        raise RuntimeError(f"A weight of shape {tuple(weight.shape)} has too few or too many inputs for int16.")
    panels = torch.zeros(math.ceil(outputs / COLUMNS), math.ceil(rows.shape[1] / 2), COLUMNS, 2, dtype=torch.int16)
    steps = np.zeros(len(panels) * COLUMNS, np.float32)
    _pack(rows.numpy(), panels.numpy(), steps)
    padded_bias = np.zeros_like(steps)
    if bias is not None:
        padded_bias[:outputs] = np.asarray(bias)
    return Weight(panels.numpy(), steps, padded_bias, outputs, (height, width), channels)


@njit(nogil=True, cache=True, fastmath={"reassoc"})
def _pack(rows: np.ndarray, panels: np.ndarray, steps: np.ndarray) -> None:
    for output, row in enumerate(rows):
        squares = TINY
        largest = float32(0)
        for value in row:
            squares += value * value
            largest = max(largest, abs(value))
        steps[output] = max(math.sqrt(squares) / WEIGHT_LENGTH, largest / LARGEST)
        factor = 1 / np.float64(steps[output])
        for at, value in enumerate(row):
            panels[output // COLUMNS, at // 2, output % COLUMNS, at % 2] = np.rint(value * factor)


def convolve(
    x: Tensor,
    weight: Weight,
    stride: tuple[int, ...] = (1, 1),
    padding: tuple[int, ...] = (0, 0),
    activation: int = NONE,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """(N, H, W, C) -> (N, H', W', K): activation(residual + scale * (conv(x) + bias)).

    Args:
        x: The input, with its channels last.
        weight: From `pack`.
        stride: The steps down and across.
        padding: The rows and columns of zeros at each side.
        activation: NONE, RELU or GELU.
        residual: Contiguous float32, which the result is written over. LANES must then divide K.
        scale: (K,) or one number.
    """
    sides = zip(x.shape[1:3], weight.kernel, stride, padding, strict=True)
    pixels = (len(x), *((side + 2 * pad - kernel) // step + 1 for side, kernel, step, pad in sides))
    shape = (*pixels, weight.outputs + -weight.outputs % LANES)
    out = torch.empty(shape, dtype=torch.float32) if residual is None else residual
    if x.shape[3:] != (weight.channels,) or out.shape != shape or out.dtype != torch.float32 or not out.is_contiguous():
        raise RuntimeError(f"This layer cannot map {tuple(x.shape)} to {tuple(out.shape)} in contiguous float32.")

    steps = weight.steps
    bias = weight.bias
    if scale is not None:
        factors = functional.pad(scale.float().expand(weight.outputs), (0, len(steps) - weight.outputs)).numpy()
        steps = steps * factors
        bias = bias * factors
    source = x.detach().float().contiguous().numpy()
    geometry = (*weight.kernel, *stride, *padding)
    if out.numel():
        _convolve(source, geometry, weight.panels, steps, bias, activation, residual is not None, out.numpy())
    return out[..., : weight.outputs].contiguous()


@njit(nogil=True, cache=True, error_model="numpy")
def _convolve(
    x: np.ndarray,
    geometry: tuple[int, ...],
    panels: np.ndarray,
    steps: np.ndarray,
    bias: np.ndarray,
    activation: int,
    adds: bool,
    out: np.ndarray,
) -> None:
    """Round a block of rows, one for each output pixel, and multiply it by one group of panels after another."""
    pairs = panels.shape[1]
    outputs = out.shape[3]
    count = out.size // outputs
    most_rows = max(8 * ROWS, CACHED_BYTES // (4 * pairs))
    block = ROWS * math.ceil(count / math.ceil(count / most_rows) / ROWS)  # the blocks are about equal
    group = COLUMNS * max(1, CACHED_BYTES // panels[0].nbytes)
    rounded = zeros(block, pairs).view(np.int16)
    row_steps = np.empty(block, np.float32)
    sums = zeros(ROWS, COLUMNS)

    start = 0
    for pixel, (image, down, across) in enumerate(np.ndindex(out.shape[:3])):
        row_steps[pixel - start] = _round_row(x, geometry, image, down, across, rounded, pixel - start)
        rows = pixel + 1 - start
        if rows < block and pixel + 1 < count:
            continue
        for first in range(0, outputs, group):
            for top in range(0, rows, ROWS):
                for column in range(first, min(first + group, outputs), COLUMNS):
                    multiply_panel(rounded, top * 2 * pairs, panels, column * 2 * pairs, pairs, sums)
                    for row in range(min(ROWS, rows - top)):
                        row_step = broadcast(row_steps[uint64(top + row)])
                        for lane in range(0, COLUMNS, LANES):
                            if column + lane < outputs:
                                y = load(sums, row * COLUMNS + lane) * row_step
                                y = y * load(steps, column + lane) + load(bias, column + lane)
                                _finish(out, (start + top + row) * outputs + column + lane, y, activation, adds)
        start = pixel + 1


@njit(forceinline=True)
def _finish(out: np.ndarray, at: int, y: Vector, activation: int, adds: bool) -> None:
    if adds:
        y += load(out, at)
    if activation == RELU:
        y = maximum(y, broadcast(0))
    elif activation == GELU:
        y = gelu(y)
    store(out, at, y)


@njit(forceinline=True, error_model="numpy")
def _round_row(
    x: np.ndarray, geometry: tuple[int, ...], image: int, down: int, across: int, rounded: np.ndarray, row: int
) -> float:
    """Round the inputs of one output pixel into a `row` of `rounded`. Returns what one level of them is worth."""
    _, height, width, channels = x.shape
    kernel_height, kernel_width, stride_down, stride_across, pad_top, pad_left = geometry
    top = down * stride_down - pad_top
    left = across * stride_across - pad_left
    first_line = max(0, -top)
    stop_line = min(kernel_height, height - top)
    skipped = max(0, -left)
    run = (min(kernel_width, width - left) - skipped) * channels  # the values of one line that lie in the image
    corner = ((image * height + top) * width + left + skipped) * channels

    # A run's last vector may overlap the one before. That makes the length a little too great, which is safe.
    squares = broadcast(TINY)
    for line in range(first_line, stop_line):
        for at in range(0, run, LANES):
            values = load(x, corner + line * width * channels + min(at, run - LANES))
            squares += values * values
    step = np.sqrt(first_lane(total(squares))) * float32(1 / INPUT_LENGTH)

    if stop_line - first_line < kernel_height or run < kernel_width * channels:
        for at in range(rounded.shape[1]):
            rounded[uint64(row), uint64(at)] = 0
    factor = broadcast(float32(1) / step)
    for line in range(first_line, stop_line):
        target = row * rounded.shape[1] + (line * kernel_width + skipped) * channels
        for start in range(0, run, LANES):
            at = min(start, run - LANES)
            store_rounded(rounded, target + at, load(x, corner + line * width * channels + at) * factor)
    return step
