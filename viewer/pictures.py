"""The JPEGs that the page shows: the squares of the deep zoom, and tiles' thumbnails."""

from dataclasses import dataclass
from threading import Lock, Semaphore

import numpy as np
import simplejpeg

from slidewise.engine.core.settings import usable_cores
from slidewise.engine.slides.base import XY
from slidewise.engine.slides.images import to_srgb
from slidewise.viewer.cache import Cache
from slidewise.viewer.catalog import Entry
from slidewise.viewer.drawing import Drawing, Window
from slidewise.viewer.sources import Opened, Sources

SQUARE_PX, THUMBNAIL_PX = 512, 256
QUALITY = 90
TURN_S = 0.1  # what one request spends on a picture that needs longer
MAX_DRAWINGS = 256  # of 0.75 MB each
MAX_CHUNK_BYTES = 256 << 20
LARGE_CHUNK_PX = 512**2  # such chunks, strips above all, serve many pictures and are kept
MAX_THREADS = 4


@dataclass(frozen=True)
class Picture:
    jpeg: bytes
    progress: float  # below 1, asking again gives a sharper one
    damaged: bool


def stretch(mpp: XY | None) -> XY:
    """Screen pixels per level-0 pixel at full size: more along one axis where pixels are not square."""
    if mpp is None or max(mpp) < 1.01 * min(mpp):
        return 1.0, 1.0
    return mpp[0] / min(mpp), mpp[1] / min(mpp)


class Pictures:
    def __init__(self) -> None:
        self.sources = Sources()
        self._drawings = Cache[tuple[Drawing, Lock]](MAX_DRAWINGS)
        self._chunks = Cache[np.ndarray](MAX_CHUNK_BYTES, lambda chunk: chunk.nbytes)
        self._threads = Semaphore(min(usable_cores(), MAX_THREADS))

    def square(self, entry: Entry, halvings: int, column: int, row: int) -> Picture:
        with self._threads:
            opened = self.sources.open(entry)
            x, y = (2**halvings / factor for factor in stretch(opened.mpp))
            return self._picture(opened, Window((column * SQUARE_PX * x, row * SQUARE_PX * y), (x, y), SQUARE_PX))

    def thumbnail(self, entry: Entry, x: int, y: int) -> Picture:
        entry.row_at(x, y)
        width, height = entry.tile_level0
        window = Window((x, y), (width / THUMBNAIL_PX, height / THUMBNAIL_PX), THUMBNAIL_PX)
        with self._threads:
            return self._picture(self.sources.open(entry), window)

    def _picture(self, opened: Opened, window: Window) -> Picture:
        def read(number: int, index: int) -> np.ndarray:
            level = opened.slide.levels[number]
            if level.chunk_px <= LARGE_CHUNK_PX:
                return level.read(index)
            return self._chunks.get((opened.key, number, index), lambda: level.read(index))

        drawing, lock = self._drawings.get((opened.key, window), lambda: (Drawing(opened.slide, window), Lock()))
        with lock:
            drawing.advance(opened.slide, read, TURN_S)
            jpeg = simplejpeg.encode_jpeg(to_srgb(drawing.pixels, opened.profile), QUALITY, colorsubsampling="444")
            return Picture(jpeg, drawing.progress, drawing.damaged)
