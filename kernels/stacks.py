"""Products of stacks of float32 matrices, on as many threads as torch uses.

Each value is summed by one thread in a fixed order, so the results do not depend on the number of threads.
"""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit, uint64

from slidewise.kernels.vectors import FLOAT_BYTES, load, multiply_add, store, zeros

# A block of sums fills twelve registers.
ROWS = 6
COLUMNS = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
DEPTH = 256  # so many rows and columns of the right matrix stay in the second-level cache
WIDTH = 128
CACHE_LINE = 16  # in values
STACK = "float32[:, :, :]"
# Runs a function on torch's own OpenMP threads. They spin between its operators, so other threads would lose a quarter.
OPENMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def empty_stack(count: int, rows: int, columns: int) -> np.ndarray:
    """Its rows, and its matrices, lie an odd number of cache lines apart, so that they do not evict each other."""
    row_lines = math.ceil(columns / CACHE_LINE) | 1
    matrix_lines = (rows * row_lines) | 1
    memory = torch.empty(count * matrix_lines * CACHE_LINE, dtype=torch.float32, device="cpu")
    return memory.as_strided((count, rows, columns), (matrix_lines * CACHE_LINE, row_lines * CACHE_LINE, 1)).numpy()


def compiled(signature: str) -> Callable[[Callable], Callable]:
    """Numba's `njit` with one signature for arrays of any layout, compiled at the first call and not on import."""

    def decorate(function: Callable) -> Callable:
        kernel = cache(lambda: njit(signature, nogil=True, cache=True)(function))
        return lambda *arguments: kernel()(*arguments)

    return decorate


def in_parallel(kernel: Callable, arrays: list[np.ndarray], *settings: Any) -> None:
    """Call `kernel(*arrays, *settings)`, with the arrays' first axis shared out among torch's threads."""
    threads = torch.get_num_threads()
    share = math.ceil(len(arrays[0]) / threads)
    starts = iter(range(0, len(arrays[0]), share))
    errors: list[BaseException] = []

    def work(_: object = None) -> None:
        try:
            for start in starts:
                kernel(*(array[start : start + share] for array in arrays), *settings)
        except BaseException as error:  # ctypes would drop it, and Ctrl-C too
            errors.append(error)

    if threads > 1 and OPENMP_PARALLEL:
        OPENMP_PARALLEL(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(work), None, threads, 0)
    work()  # whatever is left
    if errors:
        raise errors[0]


def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, add: bool = False) -> None:
    """out = left @ right, or out += left @ right. Rows of `right` and `out` are contiguous multiples of `COLUMNS`."""
    in_parallel(_multiply, [left, right, out], add)


@njit(inline="always")
def _add_block(left: np.ndarray, panels: np.ndarray, out: np.ndarray, top: int, panel: int, add: bool) -> None:
    """Six rows of left @ panels[panel], from `top` on. Past the last row, that row is computed again."""
    last = len(left) - 1
    a, b, c = top, min(top + 1, last), min(top + 2, last)
    d, e, f = min(top + 3, last), min(top + 4, last), min(top + 5, last)
    stride = out.strides[0]
    at = panel * COLUMNS * FLOAT_BYTES
    sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = zeros(COLUMNS)
    for k in range(left.shape[1]):
        values = load(panels, panel * panels.strides[0] + k * COLUMNS * FLOAT_BYTES, COLUMNS)
        sum_a = multiply_add(left[uint64(a), k], values, sum_a)
        sum_b = multiply_add(left[uint64(b), k], values, sum_b)
        sum_c = multiply_add(left[uint64(c), k], values, sum_c)
        sum_d = multiply_add(left[uint64(d), k], values, sum_d)
        sum_e = multiply_add(left[uint64(e), k], values, sum_e)
        sum_f = multiply_add(left[uint64(f), k], values, sum_f)
    if add:
        sum_a = multiply_add(1, load(out, a * stride + at, COLUMNS), sum_a)
        sum_b = multiply_add(1, load(out, b * stride + at, COLUMNS), sum_b)
        sum_c = multiply_add(1, load(out, c * stride + at, COLUMNS), sum_c)
        sum_d = multiply_add(1, load(out, d * stride + at, COLUMNS), sum_d)
        sum_e = multiply_add(1, load(out, e * stride + at, COLUMNS), sum_e)
        sum_f = multiply_add(1, load(out, f * stride + at, COLUMNS), sum_f)
    store(out, a * stride + at, sum_a)
    store(out, b * stride + at, sum_b)
    store(out, c * stride + at, sum_c)
    store(out, d * stride + at, sum_d)
    store(out, e * stride + at, sum_e)
    store(out, f * stride + at, sum_f)


@compiled(f"void({STACK}, {STACK}, {STACK}, boolean)")
def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, add: bool) -> None:
    panels = np.empty((WIDTH // COLUMNS, DEPTH + 1, COLUMNS), np.float32)  # a part of `right`, in the order of use
    for matrix in range(len(out)):
        for start in range(0, right.shape[1], DEPTH):
            factors = left[matrix, :, start : start + DEPTH]
            for column in range(0, right.shape[2], WIDTH):
                part = right[matrix, start : start + DEPTH, column : column + WIDTH]
                target = out[matrix, :, column : column + WIDTH]
                count = part.shape[1] // COLUMNS
                for k in range(len(part)):
                    for panel in range(count):
                        values = load(part, k * part.strides[0] + panel * COLUMNS * FLOAT_BYTES, COLUMNS)
                        store(panels, panel * panels.strides[0] + k * COLUMNS * FLOAT_BYTES, values)
                for top in range(0, len(factors), ROWS):
                    for panel in range(count):
                        _add_block(factors, panels, target, top, panel, add or start > 0)


@compiled(f"void({STACK}, {STACK})")
def _transpose(source: np.ndarray, out: np.ndarray) -> None:
    square = np.empty((CACHE_LINE, CACHE_LINE), np.float32)
    turned = np.empty_like(square)
    for matrix in range(len(source)):
        for top in range(0, source.shape[1], CACHE_LINE):
            for left in range(0, source.shape[2], CACHE_LINE):
                for i in range(CACHE_LINE):
                    at = matrix * source.strides[0] + (top + i) * source.strides[1] + left * FLOAT_BYTES
                    store(square, i * square.strides[0], load(source, at, CACHE_LINE))
                for i in range(CACHE_LINE):
                    for j in range(CACHE_LINE):
                        turned[i, j] = square[j, i]
                for i in range(CACHE_LINE):
                    at = matrix * out.strides[0] + (left + i) * out.strides[1] + top * FLOAT_BYTES
                    store(out, at, load(turned, i * turned.strides[0], CACHE_LINE))


def transposed(stack: np.ndarray) -> np.ndarray:
    """A copy with each matrix transposed. Its rows are contiguous, and both sides are multiples of `CACHE_LINE`."""
    count, rows, columns = stack.shape
    out = empty_stack(count, columns, rows)
    in_parallel(_transpose, [stack, out])
    return out
