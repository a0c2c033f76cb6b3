"""What an encoder takes, and the integer resampling filter that gives it exactly the pixels that Pillow would.

Exactly, because one grey level on a few pixels of a pale tile moves its features past the fidelity bound.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

PRECISION_BITS = 22
TAP_GROUP = 5  # the number of taps is a multiple of this
SUPPORT = {"bilinear": 1, "bicubic": 2}


@dataclass(frozen=True)
class InputFormat:
    """Square, resized with the encoder's own filter, and normalised."""

    size: int
    interpolation: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @cached_property
    def affine(self) -> np.ndarray:
        """(2, 3) float32: the scale and shift that take each uint8 channel to its normalised value."""
        mean = np.array(self.mean)
        std = np.array(self.std)
        return np.array([1 / (255 * std), -mean / std], np.float32)


def response(distance: np.ndarray, interpolation: str) -> np.ndarray:
    """The triangle, or Keys' cubic with a = -0.5."""
    d = np.abs(distance)
    if interpolation == "bilinear":
        return np.maximum(1 - d, 0)
    return np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * -0.5, 0))


@lru_cache(maxsize=256)
def filter_taps(length: int, size: int, interpolation: str) -> tuple[np.ndarray, np.ndarray]:
    """For each of `size` output pixels along an axis: its first source pixel, and (size, taps) int32 weights.

    The weights are in units of 2**-22. Those past an output pixel's last source pixel are zero.
    """
    scale = length / size
    stretch = max(scale, 1.0)
    centres = (np.arange(size) + 0.5) * scale
    reach = SUPPORT[interpolation] * stretch
    first, end = ((centres + side * reach + 0.5).astype(np.int64).clip(0, length) for side in (-1, 1))
    sources = first[:, None] + np.arange(TAP_GROUP * -(-(end - first).max() // TAP_GROUP))
    weights = response((sources - centres[:, None] + 0.5) * (1 / stretch), interpolation) * (sources < end[:, None])
    weights = weights / weights.cumsum(1)[:, -1:] * 2**PRECISION_BITS
    return first, np.trunc(weights + np.copysign(0.5, weights)).astype(np.int32)
