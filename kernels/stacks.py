"""Products of stacks of float32 matrices, on as many threads as torch uses.

Each value is summed by one thread in a fixed order, so the results do not depend on the number of threads.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit, uint64

from slidewise.kernels.vectors import FLOAT_BYTES, load, multiply_add, store, zeros

# A block of sums fills twelve registers.
ROWS = 6
COLUMNS = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
DEPTH = 256  # so many rows of a panel stay in the first-level cache
CACHE_LINE = 16  # in values
STACK = "float32[:, :, :]"


def empty_stack(count: int, rows: int, columns: int) -> np.ndarray:
    """Its rows, and its matrices, lie an odd number of cache lines apart, so that they do not evict each other."""
    row_lines = math.ceil(columns / CACHE_LINE) | 1
    matrix_lines = (rows * row_lines) | 1
    memory = torch.empty(count * matrix_lines * CACHE_LINE, dtype=torch.float32, device="cpu")
    return memory.as_strided((count, rows, columns), (matrix_lines * CACHE_LINE, row_lines * CACHE_LINE, 1)).numpy()


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads, "slidewise-kernel")


def in_parallel(kernel: Callable, arrays: list[np.ndarray], *settings: Any) -> None:
    """Call `kernel(*arrays, *settings)`, with the arrays' first axis shared out among the threads."""
    threads = torch.get_num_threads()
    share = math.ceil(len(arrays[0]) / threads)
    own, *others = ([array[start : start + share] for array in arrays] for start in range(0, len(arrays[0]), share))
    futures = [_pool(threads, os.getpid()).submit(kernel, *other, *settings) for other in others]
    kernel(*own, *settings)
    for future in wait(futures).done:
        future.result()


def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, add: bool = False) -> None:
    """out = left @ right, or out += left @ right. Rows of `right` and `out` are contiguous multiples of `COLUMNS`."""
    in_parallel(_multiply, [left, right, out], add)


@njit(inline="always")
def _add_block(left: np.ndarray, panel: np.ndarray, out: np.ndarray, top: int, add: bool) -> None:
    """Six rows of left @ panel, from `top` on. Past the last row, that row is computed again."""
    last = len(left) - 1
    a, b, c = top, min(top + 1, last), min(top + 2, last)
    d, e, f = min(top + 3, last), min(top + 4, last), min(top + 5, last)
    stride = out.strides[0]
    sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = zeros(COLUMNS)
    for k in range(left.shape[1]):
        values = load(panel, k * COLUMNS * FLOAT_BYTES, COLUMNS)
        sum_a = multiply_add(left[uint64(a), k], values, sum_a)
        sum_b = multiply_add(left[uint64(b), k], values, sum_b)
        sum_c = multiply_add(left[uint64(c), k], values, sum_c)
        sum_d = multiply_add(left[uint64(d), k], values, sum_d)
        sum_e = multiply_add(left[uint64(e), k], values, sum_e)
        sum_f = multiply_add(left[uint64(f), k], values, sum_f)
    if add:
        sum_a = multiply_add(1, load(out, a * stride, COLUMNS), sum_a)
        sum_b = multiply_add(1, load(out, b * stride, COLUMNS), sum_b)
        sum_c = multiply_add(1, load(out, c * stride, COLUMNS), sum_c)
        sum_d = multiply_add(1, load(out, d * stride, COLUMNS), sum_d)
        sum_e = multiply_add(1, load(out, e * stride, COLUMNS), sum_e)
        sum_f = multiply_add(1, load(out, f * stride, COLUMNS), sum_f)
    store(out, a * stride, sum_a)
    store(out, b * stride, sum_b)
    store(out, c * stride, sum_c)
    store(out, d * stride, sum_d)
    store(out, e * stride, sum_e)
    store(out, f * stride, sum_f)


@njit(f"void({STACK}, {STACK}, {STACK}, boolean)", nogil=True, cache=True)
def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, add: bool) -> None:
    panels = np.empty((right.shape[2] // COLUMNS, DEPTH + 1, COLUMNS), np.float32)
    for matrix in range(len(out)):
        for start in range(0, right.shape[1], DEPTH):
            factors = left[matrix, :, start : start + DEPTH]
            rows = right[matrix, start : start + DEPTH]
            for k in range(len(rows)):
                for panel in range(len(panels)):
                    values = load(rows, k * rows.strides[0] + panel * COLUMNS * FLOAT_BYTES, COLUMNS)
                    store(panels, panel * panels.strides[0] + k * COLUMNS * FLOAT_BYTES, values)
            for panel in range(len(panels)):
                packed = panels[panel]
                target = out[matrix, :, panel * COLUMNS :]
                for top in range(0, len(factors), ROWS):
                    _add_block(factors, packed, target, top, add or start > 0)


@njit(f"void({STACK}, float32[:, :, ::1])", nogil=True, cache=True)
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, len(out), CACHE_LINE):
        for j in range(out.shape[1]):
            for k in range(0, out.shape[2], 8):
                for row in range(i, i + CACHE_LINE):
                    for column in range(8):
                        out[uint64(row), j, uint64(k + column)] = source[uint64(row), j, uint64(k + column)]


def swap_outer_axes(array: np.ndarray) -> np.ndarray:
    """(A, B, C) -> contiguous (C, B, A), several times faster than torch. A and C are multiples of 16."""
    out = np.empty(array.shape[::-1], np.float32)
    _copy(array.T, out)
    return out
