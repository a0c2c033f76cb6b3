"""A 3x3 convolution and both of its gradients by Winograd's method (Lavin and Gray, 2016), in float32 on a CPU.

The maps are cut into tiles of `step` by `step` outputs. Tiles and filters are transformed to (step + 2)^2 points,
where the convolution is one matrix product a point. The gradients take the same way back, by the transposed transforms.
At stride 2, the middle tap meets the even pixels, and the outer taps are a convolution of two taps over the odd ones.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, uint64
from torch import Tensor

from slidewise.kernels.stacks import compiled, empty_stack, in_parallel, multiply, transposed
from slidewise.kernels.vectors import FLOAT_BYTES, load, multiply_add, store, zeros

LANES = 64  # channels that are transformed together
CHUNK_TILES = 128  # a thread transforms about so many tiles at a time, so that they stay in the cache
FILTER_COST = 25  # transforming the filters takes as long as multiplying them with so many tiles
# By their number, the points where the polynomials are evaluated, besides infinity. More would round too much.
POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    7: (0, 1, -1, 1 / 2, -1 / 2, 2),
    8: (0, 1, -1, 1 / 2, -1 / 2, 2, -2),
}
STEPS = range(2, 7)


def best_step(images: int, height: int, width: int, stride: int) -> int | None:
    """The step that costs least on such maps, or None where the plain convolution does. Only the shape decides."""
    rows, columns = math.ceil(height / stride), math.ceil(width / stride)

    def cost(step: int) -> int:
        points = step + 2 if stride == 1 else 2 * step + 1
        tiles = images * math.ceil(rows / step) * math.ceil(columns / step)
        return points**2 * (tiles + FILTER_COST)

    step = min(STEPS, key=cost)
    return step if cost(step) < 0.8 * 9 * images * rows * columns else None


def _toom_cook(step: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The paper's B^T, G and A for F(step, taps): from a tile's inputs, taps and outputs to its points."""
    points = step + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[points], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(points)).T, evaluation(taps), evaluation(step)


def _at_stride_two(step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same three for three taps at stride 2: the points of the outer taps, and then the middle tap's products."""
    inputs, taps, outputs = _toom_cook(step, 2)
    pixel = np.eye(2 * step + 1)
    tap = np.eye(3)
    return (
        np.vstack([inputs @ pixel[::2], pixel[1::2]]),
        np.vstack([taps @ tap[::2], tap[[1] * step]]),
        np.vstack([outputs, np.eye(step)]),
    )


def _along_axis(step: int, stride: int, pixels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same three for all the tiles along an axis, whose inputs overlap and reach into the padding."""
    inputs, taps, outputs = _toom_cook(step, 3) if stride == 1 else _at_stride_two(step)
    starts = range(0, pixels, step * stride)
    return (
        np.vstack([inputs @ np.eye(len(inputs), pixels, start - 1) for start in starts]),
        taps,
        np.kron(np.eye(len(starts)), outputs)[:, : math.ceil(pixels / stride)],
    )


class Sparse(NamedTuple):
    """A matrix as its nonzero values, row by row."""

    starts: np.ndarray  # of each row, and the end of the last
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Sparse":
        """Values that differ from zero only by rounding are dropped."""
        rows, columns = np.nonzero(np.abs(matrix) > 1e-9)
        starts = np.searchsorted(rows, np.arange(len(matrix) + 1))
        return cls(starts.astype(np.uint64), columns.astype(np.uint64), matrix[rows, columns].astype(np.float32))


@njit(inline="always")
def _offsets(maps: np.ndarray, axis: int) -> np.ndarray:
    """In bytes, along `axis` and the next one taken as one."""
    inner = maps.shape[axis + 1]
    offsets = np.empty(maps.shape[axis] * inner, np.int64)
    for i in range(len(offsets)):
        offsets[i] = i // inner * maps.strides[axis] + i % inner * maps.strides[axis + 1]
    return offsets


MAPS = "float32[:, :, :, :, :, :]"  # images, rows of tiles, rows in a tile, the same two for columns, channels
SPARSE = "uint64[::1], uint64[::1], float32[::1]"


@compiled(f"void({MAPS}, {MAPS}, {SPARSE}, {SPARSE})")
def _transform(
    source: np.ndarray,
    out: np.ndarray,
    down_starts: np.ndarray,
    down_columns: np.ndarray,
    down_values: np.ndarray,
    across_starts: np.ndarray,
    across_columns: np.ndarray,
    across_values: np.ndarray,
) -> None:
    """out = down @ source @ across.T, for each image and channel."""
    source_rows, source_columns = _offsets(source, 1), _offsets(source, 3)
    out_rows, out_columns = _offsets(out, 1), _offsets(out, 3)
    size = LANES * FLOAT_BYTES
    line = np.empty((len(source_columns), LANES), np.float32)  # one row of down @ source
    for image in range(len(source)):
        for channel in range(0, source.shape[5] * FLOAT_BYTES, size):
            for row in range(len(out_rows)):
                for column in range(len(source_columns)):
                    at = image * source.strides[0] + source_columns[column] + channel
                    total = zeros(LANES)
                    for k in range(down_starts[row], down_starts[row + 1]):
                        values = load(source, at + source_rows[down_columns[k]], LANES)
                        total = multiply_add(down_values[k], values, total)
                    store(line, column * size, total)
                at = image * out.strides[0] + out_rows[row] + channel
                for column in range(len(out_columns)):
                    total = zeros(LANES)
                    for k in range(across_starts[column], across_starts[column + 1]):
                        values = load(line, across_columns[k] * uint64(size), LANES)
                        total = multiply_add(across_values[k], values, total)
                    store(out, at + out_columns[column], total)


class Transform:
    """Between maps (N, H, W, C) and a stack (points, N * tiles, C). The way back is the transpose, not the inverse."""

    def __init__(self, side: int, down: np.ndarray, across: np.ndarray) -> None:
        self.side = side  # of a tile, in points
        self.pixels = (down.shape[1], across.shape[1])
        self.grid = (len(down) // self.side, len(across) // self.side)
        self.tiles = math.prod(self.grid)
        self.forth = (*Sparse.of(down), *Sparse.of(across))
        self.back = (*Sparse.of(down.T), *Sparse.of(across.T))

    def empty(self, images: int, channels: int) -> np.ndarray:
        """A stack for so many maps."""
        return empty_stack(self.side**2, images * self.tiles, channels)

    def to_points(self, maps: np.ndarray) -> np.ndarray:
        """The stack of these maps."""
        stack = self.empty(len(maps), maps.shape[3])
        in_parallel(_transform, [maps[:, None, :, None], self._as_maps(stack)], *self.forth)
        return stack

    def to_maps(self, stack: np.ndarray, out: np.ndarray) -> None:
        """Write the maps of this stack to `out`."""
        in_parallel(_transform, [self._as_maps(stack), out[:, None, :, None]], *self.back)

    def _as_maps(self, stack: np.ndarray) -> np.ndarray:
        return stack.reshape(self.side, self.side, -1, *self.grid, stack.shape[2]).transpose(2, 3, 0, 4, 1, 5)


@cache
def transforms(step: int, stride: int, height: int, width: int) -> list[Transform]:
    """Those of the inputs, the filters and the outputs."""
    down = _along_axis(step, stride, height)
    across = _along_axis(step, stride, width)
    side = len(down[1])
    return [Transform(side, *matrices) for matrices in zip(down, across, strict=True)]


def _chunks(images: int, tiles: int) -> Iterator[slice]:
    """Parts of a batch of about the same size, with as many images for one thread as for another."""
    threads = torch.get_num_threads()
    count = max(1, images * tiles // (CHUNK_TILES * threads))
    size = threads * math.ceil(images / (count * threads))
    return (slice(start, start + size) for start in range(0, images, size))


def _maps(tensor: Tensor) -> np.ndarray:
    """(N, C, H, W) -> (N, H, W, C), in the same memory if that is channels-last."""
    return tensor.detach().permute(0, 2, 3, 1).contiguous().numpy()


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class Convolution(torch.autograd.Function):
    """conv2d(x, weight, stride=stride, padding=1), with channels in multiples of `LANES`. It keeps only its inputs."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: int, step: int) -> Tensor:
        images, channels, height, width = x.shape
        inputs, filters, outputs = context.transforms = transforms(step, stride, height, width)
        context.save_for_backward(x, weight)
        taps = transposed(_maps(weight).reshape(-1, 9, channels).swapaxes(0, 1))
        filter_points = filters.to_points(taps.swapaxes(0, 1).reshape(channels, 3, 3, -1))
        y = _empty(x, images, len(weight), *outputs.pixels)
        x_maps, y_maps = _maps(x), _maps(y)
        for chunk in _chunks(images, inputs.tiles):
            y_points = outputs.empty(len(y_maps[chunk]), len(weight))
            multiply(inputs.to_points(x_maps[chunk]), filter_points, y_points)
            outputs.to_maps(y_points, y_maps[chunk])
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, weight = context.saved_tensors
        images, channels = x.shape[:2]
        inputs, filters, outputs = context.transforms
        x_maps, dy_maps = _maps(x), _maps(dy)
        dx = dw = None
        if context.needs_input_grad[0]:
            dx = _empty(x, *x.shape)
            filter_points = filters.to_points(_maps(weight))
        if context.needs_input_grad[1]:
            dw = _empty(x, *weight.shape)
            dw_points = filters.empty(len(weight), channels)
        for chunk in _chunks(images, inputs.tiles):
            dy_points = outputs.to_points(dy_maps[chunk])
            if dx is not None:
                dx_points = inputs.empty(len(x_maps[chunk]), channels)
                multiply(dy_points, filter_points, dx_points)
                inputs.to_maps(dx_points, _maps(dx)[chunk])
            if dw is not None:
                multiply(dy_points.swapaxes(1, 2), inputs.to_points(x_maps[chunk]), dw_points, add=chunk.start > 0)
        if dw is not None:
            filters.to_maps(dw_points, _maps(dw))
        return dx, dw, None, None
