"""A small picture of a whole slide, built block by block so that memory stays bounded without a pyramid."""

import math
from dataclasses import dataclass

import numpy as np

from slidewise.engine.slides.base import XY, Slide
from slidewise.engine.slides.regions import ForEach, one_by_one, reduce_level
from slidewise.engine.tissue.scale import Scale, coarsest_level, level_mpp

OVERVIEW_MPP = 8.0
MAX_OVERVIEW_PX = 8_000_000


@dataclass(frozen=True)
class Overview:
    """A whole slide at `mpp` microns a pixel."""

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
    """Read a slide's overview. If its level is damaged, the next finer one is tried.

    Args:
        slide: The open slide.
        scale: Its microns per pixel.
        tile_level: The level that tiles are read from. No finer one is tried, since its damage costs tiles anyway.
        for_each: Calls a function on every block of the level, possibly in several threads.
    """
    number, mpp = overview_level(slide, scale)
    while True:
        level = slide.levels[number]
        mpp_x, mpp_y = level_mpp(slide, scale, number)
        x = math.ceil(0.95 * mpp / mpp_x)
        y = math.ceil(0.95 * mpp / mpp_y)
        pixels, unreadable = reduce_level(level, x, y, for_each)
        if number <= tile_level or not unreadable.any():
            downsample = (level.downsample[0] * x, level.downsample[1] * y)
            return Overview(pixels, unreadable, downsample, math.sqrt(mpp_x * x * mpp_y * y))
        number -= 1
