"""Make views on a CPU core. One call takes a tile to a normalised view, which stays in the cache meanwhile.

Unsigned indices spare the test for negative ones, which stops vectorisation.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numba import float32, int32, uint32, uint64

from slidewise.kernels.augment import table as at
from slidewise.kernels.augment.colour import ONE, ZERO, kernel, recolour
from slidewise.kernels.resample import pack, turn

RADIUS = at.MAX_RADIUS


@kernel
def triangle_taps(length: int, size: int, flip: bool) -> tuple[np.ndarray, np.ndarray]:
    """(taps, size) source pixels and their weights, for an antialiased bilinear resize."""
    scale = length / size
    reach = max(scale, 1.0)
    taps = int(np.ceil(2 * reach))
    sources = np.empty((taps, size), np.uint32)
    weights = np.empty((taps, size), np.float32)
    for i in range(size):
        centre = ((size - 1 - i if flip else i) + 0.5) * scale
        first = max(int(centre - reach + 0.5), 0)
        total = 0.0
        for tap in range(taps):
            sources[tap, i] = min(first + tap, length - 1)
            weights[tap, i] = max(1 - abs(first + tap + 0.5 - centre) / reach, 0) if first + tap < length else 0
            total += weights[tap, i]
        for tap in range(taps):
            weights[tap, i] /= total
    return sources, weights


@kernel
def crop(tile: np.ndarray, row: np.ndarray) -> np.ndarray:
    """(H, W * 3) uint8 -> the crop with each pixel packed into one word, so that one load fetches all its colours."""
    left = int(row[at.LEFT])
    top = int(row[at.TOP])
    width = int(row[at.WIDTH])
    height = int(row[at.HEIGHT])
    packed = np.empty((height, width), np.int32)
    for y in range(height):
        pack(tile[top + y, 3 * left :], packed[y])
    if not row[at.TRANSPOSE]:
        return packed
    turned = np.empty((width, height), np.int32)
    turn(packed, turned)
    return turned


@kernel
def resize(packed: np.ndarray, flip_x: bool, flip_y: bool, image: np.ndarray) -> None:
    """(h, w) packed pixels -> (3, S, S) from 0 to 1. Each source row is filtered once, into a ring of rows."""
    size = image.shape[1]
    columns, across = triangle_taps(packed.shape[1], size, flip_x)
    rows, down = triangle_taps(packed.shape[0], size, False)
    down /= float32(255)
    ring = np.empty((len(rows), 3, size), np.float32)
    picked = np.empty(size, np.int32)
    ready = 0
    for y in range(size):
        while ready <= rows[-1, y]:
            slot = ready % len(ring)
            for tap in range(len(columns)):
                for x in range(size):
                    picked[x] = packed[ready, columns[tap, x]]
                for x in range(size):
                    pixel = picked[x]
                    weight = across[tap, x]
                    r = weight * float32(int32(pixel & 255))
                    g = weight * float32(int32(pixel >> 8 & 255))
                    b = weight * float32(int32(pixel >> 16))
                    if tap:
                        r = r + ring[slot, 0, x]
                        g = g + ring[slot, 1, x]
                        b = b + ring[slot, 2, x]
                    ring[slot, 0, x] = r
                    ring[slot, 1, x] = g
                    ring[slot, 2, x] = b
            ready += 1
        to = size - 1 - y if flip_y else y
        for tap in range(0, len(rows), 2):
            other = min(tap + 1, len(rows) - 1)
            a = rows[tap, y] % len(ring)
            b = rows[other, y] % len(ring)
            weight_a = down[tap, y]
            weight_b = down[other, y] if other > tap else ZERO
            for c in range(3):
                for x in range(size):
                    total = weight_a * ring[a, c, x] + weight_b * ring[b, c, x]
                    image[c, to, x] = total + image[c, to, x] if tap else total


@kernel
def smooth(source: np.ndarray, stride: int, w: np.ndarray, out: np.ndarray) -> None:
    """A symmetric filter of 2 * RADIUS + 1 taps that lie `stride` apart."""
    w0, w1, w2, w3, w4, w5, w6 = w
    s = uint64(stride)
    s2 = s + s
    s3 = uint64(3) * s
    s4 = uint64(4) * s
    s5 = uint64(5) * s
    s6 = uint64(6) * s
    if w4:
        for i in range(uint64(len(out))):
            m = i + s6
            near = w0 * source[m] + w1 * (source[m - s] + source[m + s]) + w2 * (source[m - s2] + source[m + s2])
            far = w3 * (source[m - s3] + source[m + s3]) + w4 * (source[m - s4] + source[m + s4])
            out[i] = near + far + w5 * (source[m - s5] + source[m + s5]) + w6 * (source[i] + source[m + s6])
    else:
        for i in range(uint64(len(out))):
            m = i + s6
            near = w0 * source[m] + w1 * (source[m - s] + source[m + s]) + w2 * (source[m - s2] + source[m + s2])
            out[i] = near + w3 * (source[m - s3] + source[m + s3])


@kernel
def blur(image: np.ndarray, sigma: float) -> None:
    """(3, S, S), in place, with the edges mirrored."""
    size = image.shape[1]
    distances = np.arange(RADIUS + 1)
    bell = np.exp(-0.5 * (distances / sigma) ** 2) * (distances <= np.ceil(float32(at.BLUR_REACH) * sigma))
    weights = (bell * (bell > 1e-9) / (2 * bell.sum() - 1)).astype(np.float32)  # subnormal floats are slow
    line = np.empty(size + 2 * RADIUS, np.float32)
    padded = np.empty((size + 2 * RADIUS, size), np.float32)
    for c in range(3):
        for y in range(size):
            for x in range(size):
                line[uint64(x + RADIUS)] = image[c, y, x]
            for d in range(1, RADIUS + 1):
                line[RADIUS - d] = image[c, y, d]
                line[RADIUS + size - 1 + d] = image[c, y, size - 1 - d]
            smooth(line, 1, weights, padded[RADIUS + y])
        for d in range(1, RADIUS + 1):
            for x in range(size):
                padded[RADIUS - d, x] = padded[RADIUS + d, x]
                padded[RADIUS + size - 1 + d, x] = padded[RADIUS + size - 1 - d, x]
        smooth(padded.reshape(-1), size, weights, image[c].reshape(-1))


@kernel
def finish(planes: np.ndarray, solarise: bool, affine: np.ndarray, out: np.ndarray) -> None:
    """(3, n) -> (n * 3,) normalised."""
    limit = float32(at.SOLARISE_FROM if solarise else 2)
    red, green, blue = affine[0] * float32(255)
    red_shift, green_shift, blue_shift = affine[1]
    for i in range(planes.shape[1]):
        r = planes[0, i]
        g = planes[1, i]
        b = planes[2, i]
        out[uint64(3 * i)] = (r if r < limit else ONE - r) * red + red_shift
        out[uint64(3 * i + 1)] = (g if g < limit else ONE - g) * green + green_shift
        out[uint64(3 * i + 2)] = (b if b < limit else ONE - b) * blue + blue_shift


@kernel
def make_view(tile: np.ndarray, row: np.ndarray, affine: np.ndarray, image: np.ndarray, out: np.ndarray) -> None:
    """One tile and its row of parameters -> one view in `out`. `image` is room to work in."""
    resize(crop(tile, row), row[at.FLIP_X] > 0, row[at.FLIP_Y] > 0, image)
    planes = image.reshape(3, -1)
    recolour(planes, row)
    if row[at.SIGMA]:
        blur(image, row[at.SIGMA])
    finish(planes, row[at.SOLARISE] > 0, affine, out)


@kernel
def round_to_bfloat16(bits: np.ndarray, out: np.ndarray) -> None:
    """The bits of float32 values -> those of the nearest bfloat16, with ties to even."""
    for i in range(len(out)):
        out[i] = uint32(bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> 16


def aligned(count: int) -> np.ndarray:
    """float32 that starts on a cache line. NumPy asks for huge pages, which spares a batch thousands of faults."""
    spare = np.empty(count + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:count]


def augment(
    tiles: Sequence[np.ndarray], table: np.ndarray, size: int, affine: np.ndarray, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """n tiles (H, W, 3) uint8 of any sizes, and (n, COLUMNS) parameters -> (n, 3, S, S), channels last."""
    values = 3 * size * size
    halves = dtype == torch.bfloat16
    image = aligned(values).reshape(3, size, size)
    wide = aligned(values * halves)
    out = np.empty((len(tiles), values), np.uint16) if halves else aligned(len(tiles) * values).reshape(-1, values)
    for tile, row, target in zip(tiles, table, out, strict=True):
        make_view(np.ascontiguousarray(tile).reshape(len(tile), -1), row, affine, image, wide if halves else target)
        if halves:
            round_to_bfloat16(wide.view(np.uint32), target)
    views = torch.from_numpy(out).view(dtype) if halves else torch.from_numpy(out).to(dtype)
    return views.view(-1, size, size, 3).permute(0, 3, 1, 2)
