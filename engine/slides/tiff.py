"""Aperio SVS, generic TIFF and OME-TIFF: find the pyramid among the pages, and the scale among the tags."""

import re
from contextlib import ExitStack
from pathlib import Path

from tifffile import TiffFile, TiffPage

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides import ome
from slidewise.engine.slides.base import Level, Slide, not_brightfield
from slidewise.engine.slides.stored import StoredLevel
from slidewise.engine.slides.tiff_levels import page_level
from slidewise.engine.slides.tiff_scale import base_scale

MAX_ASSOCIATED_PX = 4096  # the side of a label, macro or thumbnail that does not say what it is
ASSOCIATED = re.compile(
    r"\A(Aperio.*\n)?(label|macro|overview|thumbnail)(\s|\Z)|<ImageType>(label|overview|thumbnail)<", re.I
)


def open_tiff(path: Path, resources: ExitStack) -> Slide:
    file = resources.enter_context(TiffFile(path))
    images = ome.images_by_page(file) if file.is_ome else {}
    aperio = file.pages.first.is_tiled and file.pages.first.description.startswith("Aperio")
    pages = [
        page
        for number, page in enumerate(frame.aspage() for frame in file.pages)
        if not (page.is_mask or ASSOCIATED.search(page.description) or (aperio and not page.is_tiled))
        and not (number in images and ome.is_associated(images[number]))
    ]
    if not pages:
        raise SlideError("it holds only a label or macro image")
    base = max(pages, key=area)
    if base.index in images and ome.is_fluorescence(images[base.index]):
        raise not_brightfield("its OME metadata says fluorescence")

    # A page counts as a level only where the file marks it as one, since a label can have a slide's proportions.
    smaller = [page for page in pages if area(page) < area(base)]
    marked = [page for page in smaller if aperio or (page.is_reduced and page.index not in images)]
    levels = pyramid(base, marked + sub_pages(base))
    others = [page for page in pages if page is not base and page not in marked]
    if planes := base.imagedepth - 1 + sum(is_scene(page, base) for page in others):
        raise SlideError(f"it holds {planes + 1} scenes or focal planes; save each as a file of its own")
    for level in levels[1:] if aperio else ():
        if isinstance(level, StoredLevel) and isinstance(levels[0], StoredLevel):
            level.find_lost(levels[0])

    doubts = [f"{len(others)} smaller image(s) in the file not used"] if others else []
    name = "ome-tiff" if file.is_ome else "aperio" if aperio else "tiff"
    return Slide(path, name, levels, base_scale(base), base.iccprofile, doubts)


def area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def sub_pages(base: TiffPage) -> list[TiffPage]:
    pages: list[TiffPage] = []
    for offset in base.subifds or ():
        base.parent.filehandle.seek(offset)
        pages.append(TiffPage(base.parent, (base.index, len(pages))))
    return [page for page in pages if not ASSOCIATED.search(page.description)]


def pyramid(base: TiffPage, candidates: list[TiffPage]) -> list[Level]:
    levels = [page_level(base, (1.0, 1.0))]
    for page in sorted(candidates, key=area, reverse=True):
        alike = page.is_tiled == base.is_tiled and same_shape(page, base)
        if alike and 0 < page.imagewidth < levels[-1].width and not may_be_padded(page, base):
            levels.append(page_level(page, (base.imagewidth / page.imagewidth, base.imagelength / page.imagelength)))
    return levels


def same_shape(page: TiffPage, base: TiffPage) -> bool:
    """Whether one factor gives both of the page's sides, to within rounding."""
    width, height = base.imagewidth, base.imagelength
    return abs(page.imagewidth * height - page.imagelength * width) <= 1.5 * max(width, height)


def is_halved(page: TiffPage, base: TiffPage) -> bool:
    """Whether halving the base, once or more, gives the page's size."""
    return same_shape(page, base) and any(abs(base.imagewidth / 2**n - page.imagewidth) < 1 for n in range(1, 20))


def may_be_padded(page: TiffPage, base: TiffPage) -> bool:
    """Some writers round a level's size up to whole tiles, which hides its factor."""
    whole_tiles = page.is_tiled and not (page.imagewidth % page.tilewidth or page.imagelength % page.tilelength)
    return whole_tiles and not is_halved(page, base)


def is_scene(page: TiffPage, base: TiffPage) -> bool:
    """Neither small enough for a label, nor sized like a level that its writer left unmarked."""
    large = max(page.imagewidth, page.imagelength) > MAX_ASSOCIATED_PX
    return area(page) == area(base) or (large and not is_halved(page, base))
