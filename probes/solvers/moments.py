"""What standardises features, for the linear probe and the SVM alike."""

import math

from slidewise.kernels.arrays import Array, as_type, library

BLOCK_ROWS = 2048


def moments(features: Array, members: Array) -> tuple[Array, Array]:
    """The mean and 1 / SD, each (fits, D) float64, over each fit's `members` (fits, N). A constant column gets 0."""
    xp = library(features)
    sums = xp.zeros((2, len(members), features.shape[1]), dtype=xp.float64, device=features.device)
    for start in range(0, len(features), BLOCK_ROWS):
        block = as_type(features[start : start + BLOCK_ROWS], "float64")
        chosen = as_type(members[:, start : start + BLOCK_ROWS], "float64")
        sums[0] += chosen @ block
        sums[1] += chosen @ block**2
    mean, square = sums / members.sum(1)[:, None]
    variance = square - mean**2
    return mean, xp.where(variance > 1e-12 * square, variance, math.inf) ** -0.5
