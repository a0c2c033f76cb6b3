"""The transforms of Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), on channels-last float32.

A 3x3 convolution becomes 36 matrix products between them, with a quarter of the multiplications.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numba import float32, njit, uint64

STEP = 4  # the side of a block of output pixels
POINTS = 6  # the side of the input that such a block needs
TWO = float32(2)
FOUR = float32(4)
FIVE = float32(5)
EIGHT = float32(8)
inlined = njit(forceinline=True, fastmath={"contract"})
Line = tuple[np.float32, ...]


def transform_weights(weight: torch.Tensor) -> torch.Tensor:
    """(K, C, 3, 3) -> (36 * K, C, 1, 1): a convolution in 36 groups, one for each point, column by column."""
    g = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
    return (torch.kron(g, g) @ weight.mT.reshape(-1, 9).T).reshape(-1, weight.shape[1], 1, 1)


@inlined
def input_transform(line: Line) -> Line:
    """The paper's B^T, on six input values along one axis."""
    a, b, c, d, e, f = line
    p = e - FOUR * c
    q = d - FOUR * b
    r = e - c
    s = TWO * (d - b)
    return FOUR * a - FIVE * c + e, p + q, p - q, r + s, r - s, FOUR * b - FIVE * d + f


@inlined
def output_transform(line: Line) -> Line:
    """The paper's A^T: six products along one axis -> four outputs."""
    a, b, c, d, e, f = line
    p = b + c
    q = b - c
    r = d + e
    s = d - e
    return a + p + r, q + TWO * s, p + FOUR * r, q + EIGHT * s + f


@inlined
def six(values: np.ndarray, at: int, stride: int) -> Line:
    """Six values, `stride` apart. Unsigned indices spare the test for negative ones, which stops vectorisation."""
    return (
        values[uint64(at)],
        values[uint64(at + stride)],
        values[uint64(at + 2 * stride)],
        values[uint64(at + 3 * stride)],
        values[uint64(at + 4 * stride)],
        values[uint64(at + 5 * stride)],
    )


@cache
def transforms(channels: int) -> tuple[Callable, Callable]:
    """The two kernels, with the channels as a constant so that their inner loops are a few vector instructions."""

    @njit(nogil=True, cache=True, fastmath={"contract"})
    def into_blocks(x: np.ndarray, out: np.ndarray) -> None:
        """(N, H, W, C), padded by one -> (N, rows, columns, 36 * C)."""
        height, width = x.shape[1:3]
        columns = out.shape[2]
        # Six rows after the vertical transform, column by column, so that each block's are side by side.
        band = np.zeros((STEP * columns + 2) * POINTS * channels, np.float32)
        padding = np.zeros_like(x[0, 0])
        for n, row in np.ndindex(out.shape[:2]):
            top = STEP * row - 1
            a = x[n, top] if top >= 0 else padding
            b = x[n, top + 1]
            c = x[n, top + 2] if top + 2 < height else padding
            d = x[n, top + 3] if top + 3 < height else padding
            e = x[n, top + 4] if top + 4 < height else padding
            f = x[n, top + 5] if top + 5 < height else padding
            for i in range(width):
                at = (i + 1) * POINTS * channels
                for k in range(channels):
                    line = (a[i, k], b[i, k], c[i, k], d[i, k], e[i, k], f[i, k])
                    for point, value in enumerate(input_transform(line)):
                        band[uint64(at + point * channels + k)] = value
            for column in range(columns):
                block = out[n, row, column]
                at = STEP * column * POINTS * channels
                for k in range(POINTS * channels):
                    for point, value in enumerate(input_transform(six(band, at + k, POINTS * channels))):
                        block[uint64(point * POINTS * channels + k)] = value

    @njit(nogil=True, cache=True, fastmath={"contract"})
    def out_of_blocks(products: np.ndarray, bias: np.ndarray, out: np.ndarray, add: bool) -> None:
        """(N, rows, columns, 36 * C) -> (N, H, W, C): relu(result + bias), with what `out` holds too if `add`."""
        height, width = out.shape[1:3]
        half = np.empty(STEP * POINTS * channels, np.float32)  # transformed along one axis
        pixels = np.empty(STEP * channels, np.float32)
        for n, row, column in np.ndindex(products.shape[:3]):
            block = products[n, row, column]
            for k in range(POINTS * channels):
                for i, value in enumerate(output_transform(six(block, k, POINTS * channels))):
                    half[uint64(i * POINTS * channels + k)] = value
            for i in range(min(STEP, width - STEP * column)):
                for k in range(channels):
                    for j, value in enumerate(output_transform(six(half, i * POINTS * channels + k, channels))):
                        pixels[uint64(j * channels + k)] = value + bias[k]
                for j in range(min(STEP, height - STEP * row)):
                    target = out[n, STEP * row + j, STEP * column + i]
                    for k in range(channels):
                        total = pixels[uint64(j * channels + k)] + (target[k] if add else float32(0))
                        target[k] = float32(0) if total < 0 else total  # NaN stays NaN

    return into_blocks, out_of_blocks
