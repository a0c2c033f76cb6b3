"""What the viewer's child process does with an open slide. The server itself never decodes a slide."""

from collections.abc import Hashable
from dataclasses import dataclass
from threading import Lock

import numpy as np
import simplejpeg

from slidewise.engine.core.cache import Cache
from slidewise.engine.slides.base import Slide, StatedScale
from slidewise.engine.slides.images import to_srgb
from slidewise.viewer.drawing import Drawing, Window

QUALITY = 90
TURN_S = 0.1  # what one request spends on a picture that needs longer
MAX_DRAWINGS = 256  # of 0.75 MB each
MAX_CHUNK_BYTES = 256 << 20
LARGE_CHUNK_PX = 512**2  # such chunks, strips above all, serve many pictures and are kept

_drawings = Cache[tuple[Drawing, Lock]](MAX_DRAWINGS)
_chunks = Cache[np.ndarray](MAX_CHUNK_BYTES, lambda chunk: chunk.nbytes)


@dataclass(frozen=True)
class Picture:
    """A JPEG of a part of a slide."""

    jpeg: bytes
    progress: float  # below 1, asking again gives a sharper one
    damaged: bool


def warm_up() -> None:
    """Import the readers, which the first picture would otherwise wait for."""
    import slidewise.engine.slides.supervised  # noqa: F401


def size_and_scale(slide: Slide) -> tuple[tuple[int, int], StatedScale]:
    """The slide's size in level-0 pixels, and what it says about its scale."""
    return (slide.width, slide.height), slide.scale


def render(slide: Slide, key: Hashable, window: Window, icc: bool) -> Picture:
    """Draw `window`, or go on drawing it. `key` tells this version of this slide from all others."""

    def read(number: int, index: int) -> np.ndarray:
        level = slide.levels[number]
        if level.chunk_px <= LARGE_CHUNK_PX:
            return level.read(index)
        return _chunks.get((key, number, index), lambda: level.read(index))

    drawing, lock = _drawings.get((key, window), lambda: (Drawing(slide, window), Lock()))
    with lock:
        drawing.advance(slide, read, TURN_S)
        pixels = to_srgb(drawing.pixels, slide.icc_profile if icc else None)
        jpeg = simplejpeg.encode_jpeg(pixels, QUALITY, colorsubsampling="444")
        return Picture(jpeg, drawing.progress, drawing.damaged)
