"""Make views on a GPU, in four Triton kernels: contrast needs a view's mean, and each pass of a blur its neighbours.

The first crops, resizes, turns and recolours up to the contrast step; the second does the other colour steps; the
third blurs across; the last blurs down, solarises and normalises. Nothing is summed atomically, so runs repeat exactly.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from slidewise.kernels.augment import table as at

BLOCK = 1024
# A kernel can read only those globals that are constexpr.
LEFT, TOP, WIDTH, HEIGHT = map(tl.constexpr, (at.LEFT, at.TOP, at.WIDTH, at.HEIGHT))
TRANSPOSE, FLIP_X, FLIP_Y, STAINED = map(tl.constexpr, (at.TRANSPOSE, at.FLIP_X, at.FLIP_Y, at.STAINED))
STAIN, JITTER, HSV_HUE, HSV_GAIN = map(tl.constexpr, (at.STAIN, at.JITTER, at.HSV_HUE, at.HSV_GAIN))
GREY, SIGMA, SOLARISE, COLUMNS = map(tl.constexpr, (at.GREY, at.SIGMA, at.SOLARISE, at.COLUMNS))
NOTHING, CONTRAST, SATURATION, HUE = map(tl.constexpr, (at.NOTHING, at.CONTRAST, at.SATURATION, at.HUE))
SLOTS, BLUR_REACH, SOLARISE_FROM = map(tl.constexpr, (at.SLOTS, at.BLUR_REACH, at.SOLARISE_FROM))
RED, GREEN, BLUE = map(tl.constexpr, at.LUMA)
T: TypeAlias = tl.tensor


@triton.jit
def clamp(value: T) -> T:
    """Keep within 0 and 1."""
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def luma(r: T, g: T, b: T) -> T:
    """A colour's grey."""
    return r * RED + g * GREEN + b * BLUE


@triton.jit
def hue_share(sector: T) -> T:
    """How much of the chroma a channel loses, at `sector` sixths of a turn from its own place."""
    sector -= 6 * tl.floor(sector / 6)
    return clamp(tl.minimum(sector, 4 - sector))


@triton.jit
def shift_hsv(r: T, g: T, b: T, turns: T, gain: T) -> tuple:
    """Move the hue by `turns`, and raise the saturation by the share `gain`."""
    value = tl.maximum(r, tl.maximum(g, b))
    chroma = value - tl.minimum(r, tl.minimum(g, b))
    rise = tl.where(value == r, g - b, tl.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
    sector = rise / tl.maximum(chroma, 1e-12) + 6 * turns + 1
    chroma = tl.minimum(value, chroma + chroma * gain)
    r = value - chroma * hue_share(sector + 4)
    g = value - chroma * hue_share(sector + 2)
    return r, g, value - chroma * hue_share(sector)


@triton.jit
def jitter(r: T, g: T, b: T, row: T, mean: T, LATE: tl.constexpr) -> tuple:
    """The steps before contrast, or else those from it on."""
    contrasts = tl.zeros((), tl.int32)
    for slot in tl.static_range(SLOTS):
        step = tl.load(row + JITTER + 2 * slot)
        amount = tl.load(row + JITTER + 2 * slot + 1)
        contrasts += (step == CONTRAST).to(tl.int32)
        if (contrasts == LATE) & (step != NOTHING):
            if step == HUE:
                r, g, b = shift_hsv(r, g, b, amount, 0.0)
            else:
                base = (1 - amount) * tl.where(step == SATURATION, luma(r, g, b), tl.where(step == CONTRAST, mean, 0.0))
                r = clamp(amount * r + base)
                g = clamp(amount * g + base)
                b = clamp(amount * b + base)
    return r, g, b


@triton.jit
def restained(r: T, g: T, b: T, affine: T) -> T:
    """One channel, from the three optical densities and its row of the stain map."""
    density = tl.load(affine) * r + tl.load(affine + 1) * g + tl.load(affine + 2) * b + tl.load(affine + 3)
    return clamp((tl.exp2(tl.minimum(density, 0.0) + 8) - 1) / 255)


@triton.jit
def footprint(place: T, length: T, SIZE: tl.constexpr) -> tuple:
    """An output pixel's centre in the crop, its filter's reach, its first source pixel, and how many it may have."""
    centre = (place + 0.5) * (length / SIZE)
    reach = tl.maximum(length / SIZE, 1.0)
    return centre, reach, tl.maximum((centre - reach + 0.5).to(tl.int32), 0), tl.ceil(2 * reach).to(tl.int32)


@triton.jit
def triangle(source: T, centre: T, reach: T, length: T) -> T:
    """The bilinear filter's weight for a source pixel, which is 0 outside the crop."""
    return tl.where(source < length, tl.maximum(1 - tl.abs(source + 0.5 - centre) / reach, 0.0), 0.0)


@triton.jit
def crop_kernel(pixels: T, layout: T, table: T, image: T, sums: T, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Crop, resize, flip, restain, and jitter as far as the contrast. `sums` gets the grey that contrast needs."""
    view = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = table + view * COLUMNS
    inside = place < SIZE * SIZE
    y = tl.where(tl.load(row + FLIP_Y) > 0, SIZE - 1 - place // SIZE, place // SIZE)
    x = tl.where(tl.load(row + FLIP_X) > 0, SIZE - 1 - place % SIZE, place % SIZE)
    turned = tl.load(row + TRANSPOSE) > 0
    width = tl.load(row + WIDTH)
    height = tl.load(row + HEIGHT)
    centre_x, reach_x, first_x, taps_x = footprint(tl.where(turned, y, x), width, SIZE)
    centre_y, reach_y, first_y, taps_y = footprint(tl.where(turned, x, y), height, SIZE)
    stride = tl.load(layout + 2 * view + 1)
    left = tl.load(row + LEFT)
    top = tl.load(row + TOP)
    corner = pixels + tl.load(layout + 2 * view) + top.to(tl.int64) * stride + 3 * left.to(tl.int64)

    total = tl.zeros((BLOCK,), tl.float32)
    r = total
    g = total
    b = total
    tap = tl.zeros((), tl.int32)
    while tap < taps_x * taps_y:
        source_x = first_x + tap % taps_x
        source_y = first_y + tap // taps_x
        weight = triangle(source_x, centre_x, reach_x, width) * triangle(source_y, centre_y, reach_y, height)
        pixel = corner + source_y * stride + 3 * source_x
        used = inside & (weight > 0)
        r += weight * tl.load(pixel, used, 0).to(tl.float32)
        g += weight * tl.load(pixel + 1, used, 0).to(tl.float32)
        b += weight * tl.load(pixel + 2, used, 0).to(tl.float32)
        total += weight
        tap += 1
    scale = 1 / (255 * tl.where(inside, total, 1.0))
    r = r * scale
    g = g * scale
    b = b * scale

    if tl.load(row + STAINED) > 0:
        dr = tl.log2(255 * r + 1) - 8
        dg = tl.log2(255 * g + 1) - 8
        db = tl.log2(255 * b + 1) - 8
        r = restained(dr, dg, db, row + STAIN)
        g = restained(dr, dg, db, row + STAIN + 4)
        b = restained(dr, dg, db, row + STAIN + 8)
    r, g, b = jitter(r, g, b, row, 0.0, 0)
    tl.store(sums + view * tl.num_programs(1) + tl.program_id(1), tl.sum(tl.where(inside, luma(r, g, b), 0.0)))
    target = image + view * (3 * SIZE * SIZE) + place
    tl.store(target, r, inside)
    tl.store(target + SIZE * SIZE, g, inside)
    tl.store(target + 2 * SIZE * SIZE, b, inside)


@triton.jit
def colour_kernel(table: T, image: T, sums: T, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """The rest of the jitter, the HSV shift and greyscale, in place."""
    view = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = table + view * COLUMNS
    inside = place < SIZE * SIZE
    red = image + view * (3 * SIZE * SIZE) + place
    green = red + SIZE * SIZE
    blue = red + 2 * SIZE * SIZE
    r = tl.load(red, inside, 0.0)
    g = tl.load(green, inside, 0.0)
    b = tl.load(blue, inside, 0.0)
    r, g, b = jitter(r, g, b, row, tl.load(sums + view) / (SIZE * SIZE), 1)
    turns = tl.load(row + HSV_HUE)
    gain = tl.load(row + HSV_GAIN)
    if (turns != 0) | (gain != 0):
        r, g, b = shift_hsv(r, g, b, turns, gain)
    grey = luma(r, g, b)
    to_grey = tl.load(row + GREY) > 0
    tl.store(red, tl.where(to_grey, grey, r), inside)
    tl.store(green, tl.where(to_grey, grey, g), inside)
    tl.store(blue, tl.where(to_grey, grey, b), inside)


@triton.jit
def smooth(line: T, place: T, stride: T, sigma: T, inside: T, SIZE: tl.constexpr) -> T:
    """A Gaussian along the lines that start at `line`, mirrored at their ends."""
    value = tl.load(line + place * stride, inside, 0.0)
    total = tl.full((), 1.0, tl.float32)
    distance = tl.full((), 1, tl.int32)
    while distance <= tl.ceil(sigma * BLUR_REACH).to(tl.int32):
        weight = tl.exp(-0.5 * distance * distance / (sigma * sigma))
        before = tl.abs(place - distance)
        after = SIZE - 1 - tl.abs(SIZE - 1 - place - distance)
        value += weight * (tl.load(line + before * stride, inside, 0.0) + tl.load(line + after * stride, inside, 0.0))
        total += 2 * weight
        distance += 1
    return value / total


@triton.jit
def across_kernel(table: T, image: T, out: T, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Blur along the rows."""
    view = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = place < 3 * SIZE * SIZE
    start = view * (3 * SIZE * SIZE)
    x = place % SIZE
    value = smooth(image + start + place - x, x, 1, tl.load(table + view * COLUMNS + SIGMA), inside, SIZE)
    tl.store(out + start + place, value, inside)


@triton.jit
def finish_kernel(table: T, image: T, affine: T, out: T, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Blur down the columns, solarise, normalise, and write channels last."""
    view = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = table + view * COLUMNS
    inside = place < 3 * SIZE * SIZE
    start = view * (3 * SIZE * SIZE)
    channel = place % 3
    x = place // 3 % SIZE
    y = place // (3 * SIZE)
    value = smooth(image + start + channel * (SIZE * SIZE) + x, y, SIZE, tl.load(row + SIGMA), inside, SIZE)
    if tl.load(row + SOLARISE) > 0:
        value = tl.where(value >= SOLARISE_FROM, 1 - value, value)
    value = 255 * value * tl.load(affine + channel) + tl.load(affine + 3 + channel)
    tl.store(out + start + place, value.to(out.dtype.element_ty), inside)


def augment_on_device(
    tiles: Sequence[Tensor], table: np.ndarray, size: int, affine: np.ndarray, dtype: torch.dtype = torch.float32
) -> Tensor:
    """n tiles (H, W, 3) uint8 of any sizes, and (n, COLUMNS) parameters -> (n, 3, S, S), channels last."""
    pixels = torch.cat([tile.reshape(-1) for tile in tiles])
    count = len(tiles)
    shapes = np.array([tile.shape for tile in tiles])
    starts = shapes.prod(1).cumsum() - shapes.prod(1)
    layout, rows, scales = (
        torch.tensor(values).to(pixels.device, non_blocking=True)
        for values in (np.stack([starts, 3 * shapes[:, 1]], axis=1), table, affine)
    )
    by_pixel = (count, triton.cdiv(size * size, BLOCK))
    by_value = (count, triton.cdiv(3 * size * size, BLOCK))
    image = rows.new_empty(count, 3, size, size)
    sums = rows.new_empty(by_pixel)
    crop_kernel[by_pixel](pixels, layout, rows, image, sums, size, BLOCK)
    colour_kernel[by_pixel](rows, image, sums.sum(1), size, BLOCK)
    if table[:, at.SIGMA].any():
        sharp = image
        image = torch.empty_like(image)
        across_kernel[by_value](rows, sharp, image, size, BLOCK)
    out = rows.new_empty(count, size, size, 3, dtype=dtype)
    finish_kernel[by_value](rows, image, scales, out, size, BLOCK)
    return out.permute(0, 3, 1, 2)
