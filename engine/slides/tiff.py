"""Aperio SVS, generic TIFF and OME-TIFF: find the pyramid among the pages, and the scale among the tags."""

import logging
import re
import struct
from contextlib import ExitStack
from pathlib import Path

from tifffile import TiffFile, TiffPage

from slidewise.engine.errors import SlideError
from slidewise.engine.slides.base import Slide, check_size, not_brightfield
from slidewise.engine.slides.tiff_levels import page_level
from slidewise.engine.slides.tiff_scale import base_scale

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # what it logs of a damaged file is reported as an error here

MAX_PAGES = 2000
MAX_ASSOCIATED_PX = 4096  # the side of a label, macro or thumbnail that does not say what it is
ASSOCIATED = re.compile(r"^(label|macro|overview|thumbnail)\b|<ImageType>(label|overview|thumbnail)<", re.I | re.M)
FLUORESCENCE = re.compile(r'ContrastMethod="Fluorescence"|Illumination\w*="Epifluorescence"|\bFluor="[^"]')


def open_tiff(path: Path, resources: ExitStack) -> Slide:
    file = resources.enter_context(TiffFile(path))
    pages = specimen_pages(file)
    base = max(pages, key=area)
    check_size(base.imagewidth, base.imagelength)
    if file.is_ome and FLUORESCENCE.search(file.pages.first.description):
        raise not_brightfield("its OME metadata says fluorescence")

    levels = [page_level(base, (1.0, 1.0))]
    for page in sorted(pages, key=area, reverse=True):
        if page.imagewidth < levels[-1].width and is_level_of(page, base):
            levels.append(page_level(page, (base.imagewidth / page.imagewidth, base.imagelength / page.imagelength)))

    others = [page for page in pages if page is not base and not (area(page) < area(base) and same_shape(page, base))]
    if scenes := [page for page in others if max(page.shaped[2:4]) > MAX_ASSOCIATED_PX or area(page) == area(base)]:
        raise SlideError(f"it holds {len(scenes) + 1} scenes or focal planes; save each as a file of its own")
    doubts = [f"{len(others)} smaller image(s) in the file taken for labels"] if others else []

    name = "ome-tiff" if file.is_ome else "aperio" if is_aperio(base) else "tiff"
    return Slide(path, name, levels, base_scale(base), base.iccprofile, doubts)


def is_aperio(page: TiffPage) -> bool:
    return page.description.startswith("Aperio")


def area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def specimen_pages(file: TiffFile) -> list[TiffPage]:
    """Every page and sub-page, less those that call themselves a label, a macro image or a thumbnail."""
    if len(file.pages) > MAX_PAGES:
        raise SlideError(f"it has {len(file.pages):,} pages, and the limit is {MAX_PAGES:,}")
    file.filehandle.seek(file.pages.next_page_offset or 0)
    link = file.filehandle.read(file.tiff.offsetsize)
    if not file.pages or len(link) < file.tiff.offsetsize or struct.unpack(file.tiff.offsetformat, link)[0]:
        raise SlideError("it is truncated or damaged: its list of pages breaks off")
    named = [] if not file.is_ome else [s.keyframe.offset for s in file.series if ASSOCIATED.search(s.name)]
    pages = []
    for frame in file.pages:
        page = frame.aspage()
        if page.offset in named or ASSOCIATED.search(page.description):
            continue
        pages.append(page)
        for offset in (page.subifds or ())[:MAX_PAGES]:
            if offset >= file.filehandle.size:
                raise SlideError("it is truncated: its lower levels are missing")
            file.filehandle.seek(offset)
            pages.append(TiffPage(file, (page.index, len(pages))))
    if not pages:
        raise SlideError("it holds only a label or macro image")
    return [page for page in pages if not ASSOCIATED.search(page.description)]


def same_shape(page: TiffPage, base: TiffPage) -> bool:
    """Whether one factor gives both of the page's sides, to within rounding."""
    width, height = base.imagewidth, base.imagelength
    return abs(page.imagewidth * height - page.imagelength * width) <= 1.5 * max(width, height)


def is_level_of(page: TiffPage, base: TiffPage) -> bool:
    """A page counts only where the file marks it as a level, since a label can have a slide's proportions."""
    marked = page.is_tiled if is_aperio(base) else page.is_reduced or page.is_subifd
    return marked and page.is_tiled == base.is_tiled and same_shape(page, base)
