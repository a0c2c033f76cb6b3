"""Resize once and normalise, on a CPU core. The loops are shaped so that Numba vectorises them.

A pixel is packed into one 32-bit word, and lines are filtered across, never along. So a tile is turned on its side
for the horizontal pass, which comes first as it does in Pillow, and turned back for the vertical one.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numba import float32, int32, njit, uint64

from slidewise.kernels.filters import PRECISION_BITS, TAP_GROUP, InputFormat, filter_taps

STRIP = 176  # about so many rows are turned at a time, so that they stay in the cache
kernel = njit(nogil=True, cache=True)


@kernel
def filter_across(pixels: np.ndarray, first: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """(L, n) packed pixels -> (S, n). Five taps at a time, which spares four in five trips to the totals."""
    lines = pixels.view(np.uint8)
    last = len(pixels) - 1
    totals = np.empty(lines.shape[1], np.int32)
    for row, target in enumerate(out.view(np.uint8)):
        for i in range(len(totals)):
            totals[i] = 1 << (PRECISION_BITS - 1)
        for tap in range(0, weights.shape[1], TAP_GROUP):
            at = first[row] + tap
            w = weights[row, tap:]
            a = lines[min(at, last)]
            b = lines[min(at + 1, last)]
            c = lines[min(at + 2, last)]
            d = lines[min(at + 3, last)]
            e = lines[min(at + 4, last)]
            wa = w[0]
            wb = w[1]
            wc = w[2]
            wd = w[3]
            we = w[4]
            for i in range(len(totals)):
                totals[i] += wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i] + we * e[i]
        for i in range(len(totals)):
            target[i] = min(max(int32(totals[i] >> PRECISION_BITS), int32(0)), int32(255))


@kernel
def pack(channels: np.ndarray, pixels: np.ndarray) -> None:
    """(n * 3,) uint8 -> (n,). Unsigned indices spare the test for negative ones, which stops vectorisation."""
    for i in range(len(pixels)):
        red = channels[uint64(3 * i)]
        green = channels[uint64(3 * i + 1)]
        blue = channels[uint64(3 * i + 2)]
        pixels[i] = red | green << 8 | blue << 16


@kernel
def normalise(pixels: np.ndarray, affine: np.ndarray, out: np.ndarray) -> None:
    """(n,) packed pixels -> (n * 3,) float32."""
    red, green, blue = affine[0]
    red_shift, green_shift, blue_shift = affine[1]
    for i in range(len(pixels)):
        out[uint64(3 * i)] = float32(int32(pixels[i] & 255)) * red + red_shift
        out[uint64(3 * i + 1)] = float32(int32(pixels[i] >> 8 & 255)) * green + green_shift
        out[uint64(3 * i + 2)] = float32(int32(pixels[i] >> 16 & 255)) * blue + blue_shift


@kernel
def turn(source: np.ndarray, target: np.ndarray) -> None:
    """Transpose `source` into `target`."""
    for y in range(len(target)):
        for x in range(target.shape[1]):
            target[y, x] = source[x, y]


@kernel
def unpack_planes(pixels: np.ndarray, planes: np.ndarray) -> None:
    """(n,) packed pixels -> (3, n) uint8."""
    for channel, plane in enumerate(planes):
        for i in range(len(pixels)):
            plane[i] = pixels[i] >> 8 * channel & 255


@kernel
def resample_tile(
    tile: np.ndarray, first_x: np.ndarray, weights_x: np.ndarray, first_y: np.ndarray, weights_y: np.ndarray
) -> np.ndarray:
    """(H, W * 3) uint8 -> (S * S,) packed pixels."""
    height = len(tile)
    width = tile.shape[1] // 3
    size = len(first_x)
    strips = -(-height // STRIP)
    # `| 16` makes a row an odd number of cache lines, without which a column would evict itself.
    strip = 16 * -(-height // (16 * strips)) | 16
    packed = np.zeros((strip, width | 16), np.int32)
    turned = np.empty((width, strip), np.int32)
    narrowed = np.empty((size, strip), np.int32)
    narrow = np.empty((height, size), np.int32)
    small = np.empty((size, size), np.int32)
    for top in range(0, height, strip):
        for y in range(min(strip, height - top)):
            pack(tile[top + y], packed[y, :width])
        turn(packed, turned)
        filter_across(turned, first_x, weights_x, narrowed)
        turn(narrowed, narrow[top : top + strip])
    filter_across(narrow, first_y, weights_y, small)
    return small.reshape(-1)


def resize_packed(tile: np.ndarray, size: int, interpolation: str) -> np.ndarray:
    """(H, W, 3) uint8 -> (size * size,) packed pixels."""
    down, across = (filter_taps(length, size, interpolation) for length in tile.shape[:2])
    return resample_tile(np.ascontiguousarray(tile).reshape(len(tile), -1), *across, *down)


def resize_to_planes(tile: np.ndarray, size: int, interpolation: str) -> np.ndarray:
    """(H, W, 3) uint8 -> (3, size, size) uint8, not normalised."""
    planes = np.empty((3, size, size), np.uint8)
    unpack_planes(resize_packed(tile, size, interpolation), planes.reshape(3, -1))
    return planes


def resample(
    tiles: Iterable[np.ndarray], count: int, formats: Iterable[InputFormat]
) -> dict[InputFormat, torch.Tensor]:
    """`count` tiles (H, W, 3) uint8, of any sizes -> for each format, (count, 3, S, S) float32, channels last."""
    outputs = {to: np.empty((count, to.size, to.size * 3), np.float32) for to in formats}
    for row, tile in enumerate(tiles):
        for to, out in outputs.items():
            normalise(resize_packed(tile, to.size, to.interpolation), to.affine, out[row].reshape(-1))
    return {to: torch.from_numpy(out).unflatten(2, (-1, 3)).permute(0, 3, 1, 2) for to, out in outputs.items()}
