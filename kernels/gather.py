"""One Triton kernel from decoded chunks to encoder input: gather each tile, resample it, normalise it.

Resampling along an axis is a product with a banded matrix, so each block of output pixels is two small
matrix products on the tensor cores. As in Pillow, rows are filtered first and each pass rounds to uint8.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from slidewise.kernels.resample import InputFormat, filter_matrix

BLOCK = 32


@triton.jit
def to_grey_level(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(value + 0.5), 0.0), 255.0)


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
    channel, block_x = tl.program_id(0) % 3, tl.program_id(0) // 3
    block_y, tile = tl.program_id(1), tl.program_id(2)
    lanes = tl.arange(0, BLOCK)
    out_x, out_y = block_x * BLOCK + lanes, block_y * BLOCK + lanes
    left, top = tl.load(offsets + 2 * tile), tl.load(offsets + 2 * tile + 1)
    first_x, first_y = tl.load(starts_x + block_x), tl.load(starts_y + block_y)

    # Each weight is two halves, high and low, whose sum has nearly float32's precision.
    pixels = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step_y in range(0, BAND_Y, BLOCK):
        y = top + tl.minimum(first_y + step_y + lanes, tile_height - 1)
        filtered = tl.zeros((BLOCK, BLOCK), tl.float32)
        for step_x in range(0, BAND_X, BLOCK):
            x = left + tl.minimum(first_x + step_x + lanes, tile_width - 1)
            slot = tl.load(slots + (tile * span_y + y // chunk_height)[:, None] * span_x + (x // chunk_width)[None, :])
            within = ((y % chunk_height)[:, None] * chunk_width + (x % chunk_width)[None, :]) * 3 + channel
            source = tl.load(chunks + slot.to(tl.int64) * (chunk_height * chunk_width * 3) + within).to(tl.float16)
            across = weights_x + out_x[None, :] * (2 * BAND_X) + (step_x + lanes)[:, None]
            filtered += tl.dot(source, tl.load(across)) + tl.dot(source, tl.load(across + BAND_X))
        rounded = to_grey_level(filtered).to(tl.float16)
        down = weights_y + out_y[:, None] * (2 * BAND_Y) + (step_y + lanes)[None, :]
        pixels += tl.dot(tl.load(down), rounded) + tl.dot(tl.load(down + BAND_Y), rounded)

    normalised = to_grey_level(pixels) * tl.load(affine + channel) + tl.load(affine + 3 + channel)
    target = out + ((tile.to(tl.int64) * SIZE + out_y[:, None]) * SIZE + out_x[None, :]) * 3 + channel
    tl.store(target, normalised.to(out.dtype.element_ty), mask=(out_y < SIZE)[:, None] & (out_x < SIZE)[None, :])


@lru_cache(maxsize=256)
def banded_filter(length: int, to: InputFormat, device: torch.device) -> tuple[Tensor, Tensor]:
    """Weights (blocks x BLOCK, 2, band) float16, and for each block the first source pixel of its band."""
    blocks = torch.nn.functional.pad(filter_matrix(length, to), (0, 0, 0, -to.size % BLOCK)).split(BLOCK)
    used = [block.any(0).nonzero() for block in blocks]
    starts = [int(columns[0]) for columns in used]
    band = BLOCK * triton.cdiv(max(int(columns[-1] - columns[0]) + 1 for columns in used), BLOCK)
    padded = (torch.nn.functional.pad(block, (0, band)) for block in blocks)
    weights = torch.cat([block[:, start : start + band] for block, start in zip(padded, starts, strict=True)])
    halves = torch.stack([weights.half(), (weights - weights.half()).half()], dim=1)
    return halves.to(device), torch.tensor(starts, dtype=torch.int32, device=device)


@lru_cache
def affine_on(to: InputFormat, device: torch.device) -> Tensor:
    return to.affine.to(device)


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
