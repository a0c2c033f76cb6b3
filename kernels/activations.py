"""A transformer's activations, each in one pass, in float32 on one core."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from slidewise.kernels.vector_maths import LANES, LOG2_E, Vector, broadcast, exp2, load, maximum, polynomial, store

# log2 of the normal distribution's tail beyond t >= 0, fitted so that the GELU is off by under one part in a million.
LOG2_TAIL = tuple(
    np.array([-0.000500278717, 0.00728248453, -0.0523434415, -0.459413923, -1.15105209, -1.00000185], np.float32)
)


@njit(forceinline=True)
def gelu(x: Vector) -> Vector:
    """It is for other kernels to call."""
    zero = broadcast(0)
    size = maximum(x, zero - x)
    return maximum(x, zero) - size * exp2(polynomial(LOG2_TAIL, size))


def swiglu(x: Tensor) -> Tensor:
    """(..., 2 * C) -> (..., C): the SiLU of the first half, times the second."""
    width = x.shape[-1] // 2
    if width < LANES:
        return torch.nn.functional.silu(x[..., :width]) * x[..., width:]
    out = torch.empty(*x.shape[:-1], width, dtype=torch.float32)
    _swiglu(x.detach().float().contiguous().view(-1, 2 * width).numpy(), out.view(-1, width).numpy())
    return out


@njit(nogil=True, cache=True)
def _swiglu(x: np.ndarray, out: np.ndarray) -> None:
    rows, width = out.shape
    for row in range(rows):
        for start in range(0, width, LANES):
            at = min(start, width - LANES)  # the last vector may overlap the one before
            gate = load(x, 2 * row * width + at)
            values = load(x, (2 * row + 1) * width + at)
            store(out, row * width + at, gate * values / (broadcast(1) + exp2(gate * broadcast(-LOG2_E))))
