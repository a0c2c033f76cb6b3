"""One Triton kernel from decoded chunks to encoder input: gather each tile, resample it, normalise it.

Resampling along an axis is a product with a banded matrix, so each block of output pixels is two small
matrix products on the tensor cores. As in Pillow, rows are filtered first and each pass rounds to uint8.
Each integer weight is split in two parts that float16 holds exactly, so the pixels are exactly Pillow's.
"""

from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from slidewise.kernels.filters import PRECISION_BITS, InputFormat, filter_taps

BLOCK = 32
BITS = tl.constexpr(PRECISION_BITS)
HALF = tl.constexpr(1 << (PRECISION_BITS - 1))
LOW_BITS = tl.constexpr(11)


@triton.jit
def whole(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Join the products with the two parts of the weights into one integer."""
    return (high.to(tl.int32) << LOW_BITS) + low.to(tl.int32)


@triton.jit
def to_grey_level(total: tl.tensor) -> tl.tensor:
    """Round a weighted sum as Pillow does."""
    return tl.minimum(tl.maximum((total + HALF) >> BITS, 0), 255)


@triton.jit
def gather_kernel(
    chunks: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    weights_x: tl.tensor,
    weights_y: tl.tensor,
    starts_x: tl.tensor,
    starts_y: tl.tensor,
    affine: tl.tensor,
    out: tl.tensor,
    tile_width: tl.tensor,
    tile_height: tl.tensor,
    span_x: tl.tensor,
    span_y: tl.tensor,
    chunk_width: tl.tensor,
    chunk_height: tl.tensor,
    SIZE: tl.constexpr,
    BAND_X: tl.constexpr,
    BAND_Y: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of output pixels, of one channel of one tile."""
    channel = tl.program_id(0) % 3
    block_x = tl.program_id(0) // 3
    block_y = tl.program_id(1)
    tile = tl.program_id(2)
    lanes = tl.arange(0, BLOCK)
    out_x = block_x * BLOCK + lanes
    out_y = block_y * BLOCK + lanes
    left = tl.load(offsets + 2 * tile)
    top = tl.load(offsets + 2 * tile + 1)
    first_x = tl.load(starts_x + block_x)
    first_y = tl.load(starts_y + block_y)

    pixels = tl.zeros((BLOCK, BLOCK), tl.int32)
    for step_y in range(0, BAND_Y, BLOCK):
        y = top + tl.minimum(first_y + step_y + lanes, tile_height - 1)
        filtered = tl.zeros((BLOCK, BLOCK), tl.int32)
        for step_x in range(0, BAND_X, BLOCK):
            x = left + tl.minimum(first_x + step_x + lanes, tile_width - 1)
            slot = tl.load(slots + (tile * span_y + y // chunk_height)[:, None] * span_x + (x // chunk_width)[None, :])
            within = ((y % chunk_height)[:, None] * chunk_width + (x % chunk_width)[None, :]) * 3 + channel
            source = tl.load(chunks + slot.to(tl.int64) * (chunk_height * chunk_width * 3) + within).to(tl.float16)
            across = weights_x + out_x[None, :] * (2 * BAND_X) + (step_x + lanes)[:, None]
            filtered += whole(tl.dot(source, tl.load(across)), tl.dot(source, tl.load(across + BAND_X)))
        rounded = to_grey_level(filtered).to(tl.float16)
        down = weights_y + out_y[:, None] * (2 * BAND_Y) + (step_y + lanes)[None, :]
        pixels += whole(tl.dot(tl.load(down), rounded), tl.dot(tl.load(down + BAND_Y), rounded))

    normalised = to_grey_level(pixels) * tl.load(affine + channel) + tl.load(affine + 3 + channel)
    target = out + ((tile.to(tl.int64) * SIZE + out_y[:, None]) * SIZE + out_x[None, :]) * 3 + channel
    tl.store(target, normalised.to(out.dtype.element_ty), mask=(out_y < SIZE)[:, None] & (out_x < SIZE)[None, :])


@lru_cache(maxsize=256)
def banded_filter(length: int, to: InputFormat, device: torch.device) -> tuple[Tensor, Tensor]:
    """Weights (blocks x BLOCK, 2, band) float16, and for each block the first source pixel of its band."""
    first, taps = filter_taps(length, to.size, to.interpolation)
    starts = first[::BLOCK]
    columns = (first - starts.repeat(BLOCK)[: to.size])[:, None] + np.arange(taps.shape[1])
    weights = np.zeros((len(starts) * BLOCK, columns.max() + BLOCK))
    np.put_along_axis(weights[: to.size], columns, taps, axis=1)
    weights = weights[:, : BLOCK * triton.cdiv(int(columns[taps != 0].max()) + 1, BLOCK)]
    high = np.rint(weights / 2**LOW_BITS.value).astype(np.float16)
    halves = np.stack([high, weights - high.astype(float) * 2**LOW_BITS.value], axis=1)
    return torch.tensor(halves, dtype=torch.half, device=device), torch.tensor(starts, dtype=torch.int32, device=device)


@lru_cache
def affine_on(to: InputFormat, device: torch.device) -> Tensor:
    """The format's normalisation, kept on the device."""
    return torch.tensor(to.affine, device=device)


def gather_resample(chunks: Tensor, slots: Tensor, offsets: Tensor, shape: tuple[int, int], to: InputFormat) -> Tensor:
    """Cut N tiles of `shape` (height, width) -> (N, 3, S, S) float16, channels last.

    chunks: (C, h, w, 3) uint8. slots: (N, rows, columns) int32, the chunks that each tile lies on.
    offsets: (N, 2) int32, the x and y of each tile's corner within its first chunk. All are contiguous.
    """
    (weights_y, starts_y), (weights_x, starts_x) = (banded_filter(length, to, chunks.device) for length in shape)
    out = torch.empty(len(slots), to.size, to.size, 3, dtype=torch.float16, device=chunks.device)
    blocks = triton.cdiv(to.size, BLOCK)
    gather_kernel[3 * blocks, blocks, len(slots)](
        *(chunks, slots, offsets, weights_x, weights_y, starts_x, starts_y, affine_on(to, chunks.device), out),
        *(shape[1], shape[0], slots.shape[2], slots.shape[1], chunks.shape[2], chunks.shape[1]),
        SIZE=to.size,
        BAND_X=weights_x.shape[2],
        BAND_Y=weights_y.shape[2],
        BLOCK=BLOCK,
    )
    return out.permute(0, 3, 1, 2)
