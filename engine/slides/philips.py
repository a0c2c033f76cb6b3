"""Philips TIFF: OpenSlide knows each level's true factor, which its padded size hides; the tiles are plain TIFF."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from tifffile import TiffFile, TiffPage

from slidewise.engine.slides.base import Level, Slide
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.slides.tiff_levels import page_level
from slidewise.engine.slides.vendors import open_vendor


def open_philips(path: Path, resources: ExitStack) -> Slide:
    """Open a Philips TIFF. `resources` takes the open file."""
    slide = open_vendor(path, resources)
    file = resources.enter_context(TiffFile(path, is_philips=False))
    pages = [frame.aspage() for frame in file.pages]
    pyramid = [page for page in pages if page.is_tiled]
    return replace(slide, levels=[unpadded(page, level) for page, level in zip(pyramid, slide.levels, strict=True)])


def unpadded(page: TiffPage, true: Level) -> Level:
    """The page's stored tiles, less the rows and columns of them that lie outside the slide."""
    padded = page_level(page, true.downsample)
    if not isinstance(padded, CodedLevel):
        return true
    level = replace(padded, width=min(true.width, padded.width), height=min(true.height, padded.height))
    inside = np.arange(padded.chunks).reshape(padded.rows, padded.columns)[: level.rows, : level.columns].ravel()
    extents = padded.extents
    return replace(level, extents=replace(extents, offsets=extents.offsets[inside], lengths=extents.lengths[inside]))
