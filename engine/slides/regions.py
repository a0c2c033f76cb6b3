"""Read any part of a level, at any size, in bounded memory. `Slide.read_region` and `Slide.thumbnail` use this."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from PIL import Image

from slidewise.engine.core.errors import BrokenChunkError
from slidewise.engine.slides.base import WHITE, Level

CACHE_PX = 16_000_000  # decoded chunks that a reader keeps
MAX_READ_PX = 4096**2  # a region that needs more of its level than this is resized in parts
MAX_REDUCTION = 1000  # beyond this, a single pixel of the result would need more than that
BLOCK_PX = 2_000_000  # `reduce_level` works on blocks of about this size

Box = tuple[float, float, float, float]  # left, top, right, bottom
ForEach = Callable[[Callable, Iterable], None]


class RegionReader:
    """Reads regions of one level, and keeps the latest chunks so that neighbouring regions decode each once.

    Args:
        level: The level to read. All positions are in its own pixels.
        skip_damage: Paint a stored tile that does not decode white, and list it in `broken`. Without this, such a
            tile raises BrokenChunkError.
    """

    def __init__(self, level: Level, skip_damage: bool = False) -> None:
        # The closure must not hold `self`: a cycle would keep the cache alive until the garbage collector ran.
        broken: dict[int, str] = {}
        touched: set[int] = set()

        @lru_cache(max(2, CACHE_PX // level.chunk_px))
        def read_chunk(index: int) -> np.ndarray:
            touched.add(index)
            try:
                return level.read(index)
            except BrokenChunkError as error:
                if not skip_damage:
                    raise
                broken[index] = str(error)
                return np.full((level.chunk_height, level.chunk_width, 3), WHITE, np.uint8)

        self.level = level
        self.broken = broken  # why each chunk did not decode
        self.touched = touched  # every chunk that has been read
        self._read_chunk = read_chunk

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """(height, width, 3) uint8: the level's own pixels, white outside it."""
        return self.level.read_box(x, y, width, height, self._read_chunk)

    def read_resized(self, box: Box, size: tuple[int, int]) -> np.ndarray:
        """(height, width, 3) uint8: `box`, whose edges need not be whole, resized to `size` (width, height).

        The result is what one antialiased bilinear resize of the whole level would give there, so that neighbouring
        regions join without a seam. Whatever part of the box lies outside the level is white.
        """
        left, top, right, bottom = box
        if (right - left, bottom - top) == size and left == int(left) and top == int(top):
            return self.read(int(left), int(top), *size)
        reduction = max((right - left) / size[0], (bottom - top) / size[1])
        if reduction > MAX_REDUCTION:
            raise ValueError(f"A region cannot be reduced over {MAX_REDUCTION:,} times from the slide's nearest level.")
        first = np.minimum(np.floor((left, top)), 0)
        last = np.maximum(np.ceil((right, bottom)), (self.level.width, self.level.height))
        pixels = np.empty((size[1], size[0], 3), np.uint8)
        self._fill(pixels, np.array(box, float), math.ceil(reduction) + 1, first, last)
        return pixels

    def is_damaged(self, x: int, y: int, width: int, height: int) -> bool:
        """Whether a region that has been read touches a stored tile that did not decode."""
        return any(index in self.broken for index in self.level.chunks_in(x, y, width, height))

    def _fill(self, pixels: np.ndarray, box: np.ndarray, margin: int, first: np.ndarray, last: np.ndarray) -> None:
        """Resize `box` into `pixels`. The filter sees `margin` more pixels around it, from `first` to `last`."""
        height, width = pixels.shape[:2]
        left, top, right, bottom = box
        start = np.maximum(np.floor(box[:2]) - margin, first).astype(int)
        stop = np.minimum(np.ceil(box[2:]) + margin, last).astype(int)
        if np.prod(stop - start) <= MAX_READ_PX or width == height == 1:
            region = Image.fromarray(self.read(*start.tolist(), *(stop - start).tolist()))
            pixels[:] = region.resize((width, height), Image.Resampling.BILINEAR, tuple(box - np.tile(start, 2)))
        elif width > height:
            half = width // 2
            middle = left + (right - left) * half / width
            self._fill(pixels[:, :half], np.array([left, top, middle, bottom]), margin, first, last)
            self._fill(pixels[:, half:], np.array([middle, top, right, bottom]), margin, first, last)
        else:
            half = height // 2
            middle = top + (bottom - top) * half / height
            self._fill(pixels[:half], np.array([left, top, right, middle]), margin, first, last)
            self._fill(pixels[half:], np.array([left, middle, right, bottom]), margin, first, last)


def one_by_one(function: Callable, items: Iterable) -> None:
    """The `ForEach` that uses no threads."""
    for item in items:
        function(item)


def reduce_level(level: Level, by_x: int, by_y: int, for_each: ForEach = one_by_one) -> tuple[np.ndarray, np.ndarray]:
    """Shrink a whole level block by block, so that memory stays bounded even without a pyramid.

    Args:
        level: The level to shrink.
        by_x: How many of its pixels, across, are averaged into one.
        by_y: The same, down.
        for_each: Calls a function on every block, possibly in several threads.

    Returns:
        The (H, W, 3) uint8 picture, and an (H, W) bool mask of where it is white because a stored tile did not decode.
    """
    width = min(level.width, block_side(level.chunk_width, by_x, math.isqrt(BLOCK_PX)))
    height = block_side(level.chunk_height, by_y, BLOCK_PX // width)
    pixels = np.full((math.ceil(level.height / by_y), math.ceil(level.width / by_x), 3), WHITE, np.uint8)
    unreadable = np.zeros(pixels.shape[:2], bool)

    def covering(left: int, top: int, right: int, bottom: int) -> tuple[slice, slice]:
        return slice(top // by_y, math.ceil(bottom / by_y)), slice(left // by_x, math.ceil(right / by_x))

    def reduce_block(corner: tuple[int, int]) -> None:
        left, top = corner
        right = min(left + width, level.width)
        bottom = min(top + height, level.height)
        chunks = [index for index in level.chunks_in(left, top, width, height) if not level.is_absent(index)]
        if not chunks:
            return
        block = Image.new("RGB", (right - left, bottom - top), "white")
        for index in chunks:
            x, y = level.origin(index)
            try:
                block.paste(Image.fromarray(level.read(index)), (x - left, y - top))
            except BrokenChunkError:
                unreadable[covering(x, y, x + level.chunk_width, y + level.chunk_height)] = True
        pixels[covering(left, top, right, bottom)] = np.asarray(block.reduce((by_x, by_y)))

    corners = ((x, y) for y in range(0, level.height, height) for x in range(0, level.width, width))
    for_each(reduce_block, corners)
    return pixels, unreadable


def block_side(chunk: int, factor: int, about: int) -> int:
    """Whole output pixels, and whole chunks too where that keeps it near `about`, so that none is decoded twice."""
    both = math.lcm(chunk, factor)
    if both <= 2 * max(about, chunk):
        return both * max(1, about // both)
    return factor * math.ceil(max(about, chunk) / factor)


def shrink_level(level: Level, extent: tuple[float, float], size: tuple[int, int]) -> Image.Image:
    """The first `extent` pixels of a level, which are all of it give or take rounding, as a picture of `size`."""
    by_x = max(1, level.width // size[0])
    by_y = max(1, level.height // size[1])
    pixels, _ = reduce_level(level, by_x, by_y)
    box = (0, 0, min(extent[0] / by_x, pixels.shape[1]), min(extent[1] / by_y, pixels.shape[0]))
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, box)
