"""A linear layer in float32 on one core, with its GELU or its residual sum done while the output is in the cache.

It is for processors with AVX2 alone, where oneDNN's runs at 80% of this one's speed, and at 60% with a GELU.
Each row's result depends on that row alone, bit for bit.
"""

import numpy as np
import torch
from numba import njit, uint64
from torch import Tensor

from slidewise.kernels.activations import gelu
from slidewise.kernels.vector_maths import LANES, Vector, broadcast, load, store

ROWS = 6  # multiplied together: their sums take twelve of AVX2's sixteen registers
CACHED_BYTES = 256 << 10  # of the weights, which meet every row before the next are read: half of a small L2 cache


def pack(weight: Tensor) -> np.ndarray:
    """(K, C) -> (K / LANES, C, LANES): panels that each hold the weights of LANES outputs. LANES must divide K."""
    panels = weight.float().unflatten(0, (-1, LANES)).mT
    return panels.clone(memory_format=torch.contiguous_format).numpy()  # torch aligns its memory to cache lines


def linear(x: Tensor, packed: np.ndarray, bias: np.ndarray, with_gelu: bool = False) -> Tensor:
    """(..., C) -> (..., K): x @ weight.T + bias, and then the GELU if `with_gelu`."""
    out = torch.empty(*x.shape[:-1], len(bias), dtype=torch.float32)
    return _checked_linear(x, packed, bias, with_gelu, np.empty(0, np.float32), out)


def add_linear_(residual: Tensor, x: Tensor, packed: np.ndarray, bias: np.ndarray, scale: Tensor) -> Tensor:
    """residual + scale * (x @ weight.T + bias), written over `residual`, which is contiguous. `scale` is (K,)."""
    return _checked_linear(x, packed, bias, False, scale.float().expand(len(bias)).contiguous().numpy(), residual)


def _checked_linear(
    x: Tensor, packed: np.ndarray, bias: np.ndarray, with_gelu: bool, scale: np.ndarray, out: Tensor
) -> Tensor:
    panels, inputs, _ = packed.shape
    outputs = panels * LANES
    if x.shape[-1] != inputs or len(bias) != outputs or out.shape != (*x.shape[:-1], outputs):
        raise RuntimeError(f"A {outputs}x{inputs} weight cannot map {tuple(x.shape)} to {tuple(out.shape)}.")
    if out.dtype != torch.float32 or not out.is_contiguous():
        raise RuntimeError("The residual must be contiguous float32.")
    rows = x.detach().float().contiguous().view(-1, inputs)
    _linear(rows.numpy(), packed, bias, with_gelu, scale, out.view(-1, outputs).numpy())
    return out


@njit(nogil=True, cache=True)
def _linear(
    x: np.ndarray, packed: np.ndarray, bias: np.ndarray, with_gelu: bool, scale: np.ndarray, out: np.ndarray
) -> None:
    """If `scale` is not empty, the scaled result is added to `out`."""
    rows, inputs = x.shape
    outputs = len(bias)
    group = LANES * max(1, CACHED_BYTES // packed[0].nbytes)
    results = np.empty((ROWS, LANES), np.float32)
    for first in range(0, outputs, group):
        for top in range(0, rows, ROWS):
            for column in range(first, min(first + group, outputs), LANES):
                for row, sums in enumerate(multiply_rows(x, top, inputs, packed, column * inputs)):
                    store(results, row * LANES, sums + load(bias, column))
                if with_gelu:
                    for at in range(0, ROWS * LANES, LANES):
                        store(results, at, gelu(load(results, at)))
                for row in range(min(ROWS, rows - top)):
                    at = (top + row) * outputs + column
                    result = load(results, row * LANES)
                    store(out, at, load(out, at) + load(scale, column) * result if len(scale) else result)


@njit(forceinline=True)
def multiply_rows(left: np.ndarray, top: int, depth: int, right: np.ndarray, at: int) -> tuple[Vector, ...]:
    """left[top : top + ROWS, :depth], times the (depth, LANES) panel at flat position `at` of `right`.

    Rows past the end repeat the last. It is for other kernels to call.
    """
    last = len(left) - 1
    a = b = c = d = e = f = broadcast(0)
    for k in range(depth):
        lanes = load(right, at + k * LANES)
        # Unsigned indices spare the test for negative ones.
        a += broadcast(left[uint64(top), k]) * lanes
        b += broadcast(left[uint64(min(top + 1, last)), k]) * lanes
        c += broadcast(left[uint64(min(top + 2, last)), k]) * lanes
        d += broadcast(left[uint64(min(top + 3, last)), k]) * lanes
        e += broadcast(left[uint64(min(top + 4, last)), k]) * lanes
        f += broadcast(left[uint64(min(top + 5, last)), k]) * lanes
    return a, b, c, d, e, f
