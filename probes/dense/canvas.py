"""An image or a slide as one picture at a model's scale, of which any part can be read in bounded memory."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image

from slidewise.engine.core.errors import BrokenChunkError
from slidewise.engine.slides.base import WHITE, Slide
from slidewise.engine.tissue.scale import Scale, choose_level

CACHE_PX = 16_000_000
MAX_READ_PX = 4096**2


class Canvas:
    """Without a scale, level 0 as it is. Stored tiles that do not decode are white, and listed in `broken`."""

    def __init__(self, slide: Slide, scale: Scale | None, mpp: float | None) -> None:
        self.slide, base = slide, slide.levels[0]
        self.level = level = slide.levels[choose_level(slide, scale, mpp) if scale and mpp else 0]
        self.native = np.array([base.width, base.height])
        self.width, self.height = working_size((base.width, base.height), scale, mpp)
        self.factor = self.native / (self.width, self.height)  # level-0 pixels per pixel, in x and y
        self.broken: dict[int, str] = {}
        self.touched = touched = set[int]()
        broken = self.broken

        @lru_cache(max(2, CACHE_PX // level.chunk_px))
        def chunk(index: int) -> np.ndarray:
            touched.add(index)
            try:
                return level.read(index)
            except BrokenChunkError as error:
                broken[index] = str(error)
                return np.full((level.chunk_height, level.chunk_width, 3), WHITE, np.uint8)

        self._chunk = chunk

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """(height, width, 3) uint8, cut at the edges: that part of the level, resized whole with antialiasing."""
        width, height = min(width, self.width - x), min(height, self.height - y)
        by_x, by_y = self.factor / self.level.downsample
        if by_x == by_y == 1:
            return self.read_level(x, y, width, height)
        if width * by_x * height * by_y > MAX_READ_PX and max(width, height) > 1:
            if width > height:
                half = width // 2
                return np.hstack([self.read(x, y, half, height), self.read(x + half, y, width - half, height)])
            half = height // 2
            return np.vstack([self.read(x, y, width, half), self.read(x, y + half, width, height - half)])
        box = np.minimum(np.array([x, y, x + width, y + height]) * ((by_x, by_y) * 2), self._level_size * 2)
        reach = math.ceil(max(by_x, by_y)) + 1
        start = np.maximum(box[:2].astype(int) - reach, 0)
        end = np.minimum(box[2:].astype(int) + reach + 1, self._level_size)
        region = Image.fromarray(self.read_level(*start.tolist(), *(end - start).tolist()))
        return np.array(region.resize((width, height), Image.Resampling.BILINEAR, tuple(box - np.tile(start, 2))))

    def read_level(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """(height, width, 3) uint8, in the level's own pixels."""
        return self.level.read_box(x, y, width, height, self._chunk)

    def is_damaged(self, x: int, y: int, width: int, height: int) -> bool:
        """Of a part of the level that has been read."""
        return any(index in self.broken for index in self.level.chunks_in(x, y, width, height))

    @property
    def _level_size(self) -> tuple[int, int]:
        return self.level.width, self.level.height


def working_size(native: tuple[int, int], scale: Scale | None, mpp: float | None) -> tuple[int, int]:
    if scale is None or mpp is None:
        return native
    width, height = (max(1, round(side * own / mpp)) for side, own in zip(native, scale.mpp, strict=True))
    return width, height
