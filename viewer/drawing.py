"""Draw a part of a slide at any scale, one stored chunk at a time, so that it can stop and go on.

Where the pyramid lacks a fitting level, a picture may need gigapixels. Its chunks are therefore taken from coarse to
fine, each standing in for its unread neighbours: the first moment gives a blurred whole, and later ones sharpen it.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from slidewise.engine.core.errors import BrokenChunkError
from slidewise.engine.slides.base import WHITE, XY, Level, Slide
from slidewise.engine.tissue.scale import LEVEL_TOLERANCE

UNREADABLE = (150, 150, 150)
QUICK_PX = 5_000_000  # so little is finished at once, however long it takes

Read = Callable[[int, int], np.ndarray]  # a level's number and a chunk's index -> its pixels


@dataclass(frozen=True)
class Window:
    """A square picture's place on the slide."""

    corner: XY  # in level-0 pixels
    step: XY  # level-0 pixels per pixel of the picture
    side: int


class Span(NamedTuple):
    """Along one axis: a chunk, the picture's pixels whose centres lie in it, and where in the chunk those lie."""

    chunk: int
    start: int
    stop: int
    low: float
    high: float
    size: int  # the chunk's pixels that are inside the image


def spans(corner: float, step: float, side: int, chunk: int, size: int) -> list[Span]:
    """In a level's pixels. A chunk that holds no pixel's centre is left out, which bounds the work at any scale."""
    centres = corner + (np.arange(side) + 0.5) * step
    inside = np.flatnonzero((centres >= 0) & (centres < size))
    numbers, firsts, counts = np.unique(centres[inside] // chunk, return_index=True, return_counts=True)
    found = []
    starts = inside[firsts].tolist()
    for number, start, count in zip(numbers.astype(int).tolist(), starts, counts.tolist(), strict=True):
        low = corner + start * step - number * chunk
        inside_px = min(chunk, size - number * chunk)
        found.append(Span(number, start, start + count, max(low, 0), min(low + count * step, inside_px), inside_px))
    return found


def coarse_to_fine(rows: int, columns: int) -> Iterator[tuple[int, int, int]]:
    """Each cell once, with the side of the square from it whose other cells all come later."""
    stride = 1 << max(rows, columns).bit_length()
    if rows and columns:
        yield 0, 0, stride
    while stride > 1:
        stride //= 2
        for row in range(0, rows, stride):
            for column in range(0, columns, stride):
                if row & stride or column & stride:
                    yield row, column, stride


class Drawing:
    """A picture of a window that is being drawn. It holds no open file, and one thread at a time may advance it."""

    def __init__(self, slide: Slide, window: Window) -> None:
        self.number = slide.level_for(window.step, LEVEL_TOLERANCE)
        level = slide.levels[self.number]
        corner = np.divide(window.corner, level.downsample).tolist()
        step = np.divide(window.step, level.downsample).tolist()
        self.across = spans(corner[0], step[0], window.side, level.chunk_width, level.width)
        self.down = spans(corner[1], step[1], window.side, level.chunk_height, level.height)
        self.pixels = np.full((window.side, window.side, 3), WHITE, np.uint8)
        self.total = len(self.down) * len(self.across)  # in chunks
        self.done = 0
        self.damaged = False
        self._order = coarse_to_fine(len(self.down), len(self.across))
        self._next = next(self._order, None)

    @property
    def progress(self) -> float:
        return self.done / self.total if self.total else 1.0

    def advance(self, slide: Slide, read: Read, seconds: float) -> None:
        """Draw at least one more chunk, and go on for about `seconds`."""
        level = slide.levels[self.number]
        until = time.monotonic() + seconds
        while self._next is not None:
            self._draw(level, read, *self._next)
            self.done += 1
            self._next = next(self._order, None)
            if time.monotonic() >= until and (self.total - self.done) * level.chunk_px > QUICK_PX:
                return

    def _draw(self, level: Level, read: Read, row: int, column: int, stride: int) -> None:
        """Draw one chunk, and let it stand in for the `stride` x `stride` chunks from it until they are drawn."""
        y = self.down[row]
        x = self.across[column]
        piece = self._piece(level, read, x, y)
        if stride > 1 and self.total * level.chunk_px > QUICK_PX:
            bottom = self.down[min(row + stride, len(self.down)) - 1].stop
            right = self.across[min(column + stride, len(self.across)) - 1].stop
            stretched = tuple(axis for axis, more in enumerate((bottom > y.stop, right > x.stop)) if more)
            self.pixels[y.start : bottom, x.start : right] = piece.mean(stretched, keepdims=True)
        self.pixels[y.start : y.stop, x.start : x.stop] = piece

    def _piece(self, level: Level, read: Read, x: Span, y: Span) -> np.ndarray:
        """(h, w, 3), or (1, 1, 3) where it is of one colour."""
        index = y.chunk * level.columns + x.chunk
        if level.is_absent(index):
            return np.full((1, 1, 3), WHITE, np.uint8)
        try:
            chunk = read(self.number, index)
        except BrokenChunkError:
            self.damaged = True
            return np.array([[UNREADABLE]], np.uint8)
        left = int(x.low)  # a strip can be far larger than the part that is wanted
        top = int(y.low)
        part = Image.fromarray(chunk[top : min(int(y.high) + 1, y.size), left : min(int(x.high) + 1, x.size)])
        box = (x.low - left, y.low - top, x.high - left, y.high - top)
        return np.asarray(part.resize((x.stop - x.start, y.stop - y.start), Image.Resampling.BOX, box))
