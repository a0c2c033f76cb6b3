"""Philips TIFF: OpenSlide knows each level's true factor, which its padded size hides; the tiles are plain TIFF."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tifffile import TiffFile

from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.tiff_levels import page_level
from slidewise.engine.slides.vendors import open_vendor


def open_philips(path: Path, resources: ExitStack) -> Slide:
    slide = open_vendor(path, resources)
    file = resources.enter_context(TiffFile(path, is_philips=False))
    pages = [page.aspage() for page in file.pages]
    pyramid = [page for page in pages if page.is_tiled and (page.index == 0 or page.is_reduced)]
    return replace(
        slide, levels=[page_level(page, level.downsample) for page, level in zip(pyramid, slide.levels, strict=True)]
    )
