"""Round each row of a matrix to 256 levels between its own extremes, and undo that on a product of such rows."""

import numpy as np
from numba import float32, int32, njit, uint8

kernel = njit(nogil=True, cache=True, fastmath={"contract"})
LEVELS = float32(255)
HALF = float32(0.5)
TINY = float32(1e-30)
MAGNITUDE = int32(0x7FFFFFFF)
# The normal distribution function on [-4, 4] is 1/2 + t * polynomial(t²), by least squares. Highest power first.
NORMAL_REACH = float32(4)
NORMAL = tuple(
    np.array(
        [
            -1.123242177e-09,
            9.345390086e-08,
            -3.395445612e-06,
            7.156332925e-05,
            -9.838397301e-04,
            9.422555303e-03,
            -6.574553926e-02,
            3.985921820e-01,
        ],
        np.float32,
    )
)


@kernel
def quantise_rows(x: np.ndarray, centre: np.ndarray, gain: np.ndarray, out: np.ndarray, spans: np.ndarray) -> None:
    """(N, C) float32 -> `out` (N, C) uint8 and `spans` (N, 2), with (x - centre) * gain = out * step + lowest."""
    row = np.empty(x.shape[1], np.float32)
    bits = row.view(np.int32)
    ends = np.empty(2, np.int32)
    extremes = ends.view(np.float32)
    for n in range(len(x)):
        for k in range(len(row)):
            row[k] = (x[n, k] - centre[k]) * gain[k]
        # Floats are compared as integers of the same order, which vectorises and lets NaN through.
        low = MAGNITUDE
        high = int32(-MAGNITUDE)
        for k in range(len(row)):
            key = int32(bits[k] ^ ((bits[k] >> 31) & MAGNITUDE))
            low = min(low, key)
            high = max(high, key)
        ends[0] = low ^ ((low >> 31) & MAGNITUDE)
        ends[1] = high ^ ((high >> 31) & MAGNITUDE)
        lowest = extremes[0]
        step = (extremes[1] - lowest) / LEVELS + TINY
        spans[n, 0] = step
        spans[n, 1] = lowest
        scale = float32(1) / step
        for k in range(len(row)):
            out[n, k] = uint8(int32((row[k] - lowest) * scale + HALF))


@kernel
def restore_rows(
    products: np.ndarray, spans: np.ndarray, weight_sums: np.ndarray, bias: np.ndarray, gelu: bool
) -> None:
    """In place: (N, K) products of quantised rows with a weight matrix -> those of the rows themselves, plus bias.

    The GELU is within 0.001 of the true one, which is less than the next rounding.
    """
    for n in range(len(products)):
        row = products[n]
        step = spans[n, 0]
        lowest = spans[n, 1]
        for k in range(len(row)):
            row[k] = row[k] * step + (lowest * weight_sums[k] + bias[k])
        if not gelu:
            continue
        for k in range(len(row)):
            t = min(max(row[k], -NORMAL_REACH), NORMAL_REACH)
            total = float32(0)
            for coefficient in NORMAL:
                total = total * (t * t) + coefficient
            row[k] *= HALF + t * total if row[k] > -NORMAL_REACH else float32(0)
