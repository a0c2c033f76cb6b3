"""A small picture of a whole slide, built block by block so that memory stays bounded without a pyramid."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from slidewise.engine.core.errors import BrokenChunkError
from slidewise.engine.slides.base import WHITE, XY, Level, Slide
from slidewise.engine.tissue.scale import Scale, coarsest_level, level_mpp

OVERVIEW_MPP = 8.0
MAX_OVERVIEW_PX = 8_000_000
BLOCK_PX = 2_000_000

ForEach = Callable[[Callable, Iterable], None]


def one_by_one(function: Callable, items: Iterable) -> None:
    for item in items:
        function(item)


@dataclass(frozen=True)
class Overview:
    pixels: np.ndarray  # (H, W, 3) uint8
    unreadable: np.ndarray  # (H, W) bool
    downsample: XY  # level-0 pixels per pixel
    mpp: float


def overview_level(slide: Slide, scale: Scale) -> tuple[int, float]:
    """The level to start from, and the microns per pixel to reduce it to."""
    base = slide.levels[0]
    mpp = max(OVERVIEW_MPP, math.sqrt(base.width * base.height * math.prod(scale.mpp) / MAX_OVERVIEW_PX))
    return coarsest_level(slide, scale, mpp), mpp


def read_overview(slide: Slide, scale: Scale, tile_level: int, for_each: ForEach = one_by_one) -> Overview:
    """A damaged level gives way to the next finer one, down to `tile_level`, whose damage costs tiles anyway."""
    number, mpp = overview_level(slide, scale)
    while True:
        level, (mpp_x, mpp_y) = slide.levels[number], level_mpp(slide, scale, number)
        x, y = (math.ceil(0.95 * mpp / own) for own in (mpp_x, mpp_y))
        pixels, unreadable = reduce_level(level, x, y, for_each)
        if number <= tile_level or not unreadable.any():
            downsample = (level.downsample[0] * x, level.downsample[1] * y)
            return Overview(pixels, unreadable, downsample, math.sqrt(mpp_x * x * mpp_y * y))
        number -= 1


def reduce_level(level: Level, by_x: int, by_y: int, for_each: ForEach) -> tuple[np.ndarray, np.ndarray]:
    """The mean of every `by_x` x `by_y` pixels, and where they could not be read."""
    width = min(level.width, block_side(level.chunk_width, by_x, math.isqrt(BLOCK_PX)))
    height = block_side(level.chunk_height, by_y, BLOCK_PX // width)
    pixels = np.full((-(-level.height // by_y), -(-level.width // by_x), 3), WHITE, np.uint8)
    unreadable = np.zeros(pixels.shape[:2], bool)

    def reduce_block(corner: tuple[int, int]) -> None:
        left, top = corner
        right, bottom = min(left + width, level.width), min(top + height, level.height)
        chunks = [index for index in level.chunks_in(left, top, width, height) if not level.is_absent(index)]
        if not chunks:
            return
        block = Image.new("RGB", (right - left, bottom - top), "white")
        for index in chunks:
            x, y = level.origin(index)
            try:
                block.paste(Image.fromarray(level.read(index)), (x - left, y - top))
            except BrokenChunkError:
                last_x, last_y = (x + level.chunk_width - 1) // by_x, (y + level.chunk_height - 1) // by_y
                unreadable[y // by_y : last_y + 1, x // by_x : last_x + 1] = True
        pixels[top // by_y : -(-bottom // by_y), left // by_x : -(-right // by_x)] = np.asarray(
            block.reduce((by_x, by_y))
        )

    corners = ((x, y) for y in range(0, level.height, height) for x in range(0, level.width, width))
    for_each(reduce_block, corners)
    return pixels, unreadable


def block_side(chunk: int, factor: int, about: int) -> int:
    """Whole output pixels, and whole chunks too where that keeps it near `about`, so that none is decoded twice."""
    both = math.lcm(chunk, factor)
    if both <= 2 * max(about, chunk):
        return both * max(1, about // both)
    return factor * -(-max(about, chunk) // factor)
