"""Aperio SVS, generic TIFF and OME-TIFF: find the pyramid among the pages, and the scale among the tags."""

import math
import re
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import COMPRESSION, TiffFile, TiffPage

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.progress import Notice
from slidewise.engine.slides import ome
from slidewise.engine.slides.base import Level, Slide, check_size, have_same_shape, not_brightfield
from slidewise.engine.slides.colours import (
    check_channels_are_brightfield,
    check_not_fluorescence,
    have_same_colours,
    rgb_order,
)
from slidewise.engine.slides.planes import default_plane, plane_warnings
from slidewise.engine.slides.stored import StoredLevel
from slidewise.engine.slides.tiff_levels import channels_level, page_level
from slidewise.engine.slides.tiff_scale import base_scale

MAX_ASSOCIATED_PX = 4096  # the side of a label, macro or thumbnail that does not say what it is
FALSE_PYRAMID = (
    "its reduced levels have false colours and were not used, which makes it slow to read; "
    "libvips writes sound ones with --rgbjpeg"
)
ASSOCIATED = re.compile(
    r"\A(Aperio.*\n)?(label|macro|overview|thumbnail)(\s|\Z)|<ImageType>(label|overview|thumbnail)<", re.I
)


def open_tiff(path: Path, resources: ExitStack) -> Slide:
    """Open a TIFF that no vendor's reader claims. `resources` takes the open file."""
    file = resources.enter_context(TiffFile(path))
    images = ome.images_by_page(file) if file.is_ome else {}
    aperio = file.pages.first.is_tiled and file.pages.first.description.startswith("Aperio")
    pages = specimen_pages(file, images, aperio)
    base = max(pages, key=area)
    channels = ome.channels(images[base.index]) if base.index in images else []
    check_not_fluorescence(channels)

    # A page counts as a level only where the file marks it as one, since a label can have a slide's proportions.
    smaller = [page for page in pages if area(page) < area(base)]
    marked = [page for page in smaller if aperio or (page.is_reduced and page.index not in images)]
    full_size = [page for page in pages if area(page) == area(base)]
    stack = Stack.of(base, full_size)
    used = {page.offset for page in [*marked, *stack.pages]}
    others = [page for page in pages if page.offset not in used]
    scenes = 1 + sum(is_scene(page, base) for page in others)
    if scenes > 1 and base.samplesperpixel == 1:
        raise not_brightfield(f"it has {scenes} grey pages that are not the three channels of one image")
    if scenes > 1:
        raise SlideError(f"it holds {scenes} scenes or time points; save each as a file of its own")

    levels = pyramid(stack.choose(marked, rgb_order(channels)))
    if stack.has_channels:
        check_channels_are_brightfield(channels, levels[0])
    if aperio and isinstance(levels[0], StoredLevel):
        for level in levels[1:]:
            if isinstance(level, StoredLevel):
                level.find_lost(levels[0])

    planes = max(len(stack.planes), base.imagedepth)
    doubts = plane_warnings(planes, default_plane(planes))
    if base.compression == COMPRESSION.JPEG_2000_LOSSY:
        sound = levels_in_true_colours(levels)
        if len(sound) < len(levels):
            doubts.append(Notice("false-pyramid", FALSE_PYRAMID))
        levels = sound
    if others:
        doubts.append(Notice("unused-images", f"{len(others)} smaller image(s) in the file not used"))
    name = "aperio" if aperio else "tiff"
    return Slide(path, "ome-tiff" if file.is_ome else name, levels, base_scale(base), base.iccprofile, doubts)


def specimen_pages(file: TiffFile, images: dict[int, Element], aperio: bool) -> list[TiffPage]:
    """The pages that are no label, macro image, thumbnail or mask."""
    associated = {page for image in images.values() if ome.is_associated(image) for page in ome.pages(image)}
    pages = []
    for number, frame in enumerate(file.pages):
        page = frame.aspage()
        is_named = number in associated or ASSOCIATED.search(page.description)
        if not (page.is_mask or is_named or (aperio and not page.is_tiled)):
            pages.append(page)
    if not pages:
        raise SlideError("it holds only a label or macro image")
    return pages


@dataclass(frozen=True)
class Stack:
    """The full-size pages of one image. Each focal plane has one colour page, or three grey ones."""

    planes: list[list[TiffPage]]

    @classmethod
    def of(cls, base: TiffPage, full_size: list[TiffPage]) -> "Stack":
        """The stack that tifffile finds in the file's metadata, or else `base` alone."""
        alone = cls([[base]])
        if len(full_size) == 1:
            return alone
        by_offset = {page.offset: page for page in full_size}
        for series in base.parent.series:
            frames = [frame for frame in series.pages if frame is not None and frame.parent is base.parent]
            pages = [by_offset[frame.offset] for frame in frames if frame.offset in by_offset]
            sizes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS"}
            if base not in pages or not set(sizes) <= {"Z", "C"} or len(pages) != math.prod(sizes.values()):
                continue
            if sizes.get("C", 1) != (3 if base.samplesperpixel == 1 else 1):
                continue
            numbers = np.arange(len(pages)).reshape(list(sizes.values()))
            if list(sizes) == ["C", "Z"]:
                numbers = numbers.T
            return cls([[pages[n] for n in plane] for plane in numbers.reshape(sizes.get("Z", 1), -1)])
        return alone

    @property
    def has_channels(self) -> bool:
        return len(self.planes[0]) == 3

    @property
    def pages(self) -> list[TiffPage]:
        """All of them, in the file's order."""
        return sorted((page for plane in self.planes for page in plane), key=lambda page: page.treeindex)

    def choose(self, marked: list[TiffPage], order: list[int]) -> list[list[TiffPage]]:
        """For level 0 and then each smaller size, the default plane's one page, or its red, green and blue ones.

        Args:
            marked: Pages that are reduced copies of the stack's. Those of one size come in the stack's own order.
            order: Which channels are red, green and blue.
        """
        chosen = self.planes[default_plane(len(self.planes))]
        if self.has_channels:
            chosen = [chosen[channel] for channel in order]
        found = [chosen]
        found += (list(pages) for pages in zip(*map(sub_pages, chosen), strict=False))

        in_order = self.pages
        by_size = defaultdict(list)
        for page in marked:
            by_size[page.imagewidth, page.imagelength].append(page)
        for pages in by_size.values():
            if len(pages) == len(in_order) or len(in_order) == 1:
                found.append([pages[in_order.index(page)] for page in chosen])
        return found


def area(page: TiffPage) -> int:
    """The number of pixels of a page."""
    return page.imagewidth * page.imagelength


def sub_pages(base: TiffPage) -> list[TiffPage]:
    """The reduced copies that hang below a page as SubIFDs."""
    pages: list[TiffPage] = []
    for offset in base.subifds or ():
        base.parent.filehandle.seek(offset)
        pages.append(TiffPage(base.parent, (base.index, len(pages))))
    return [page for page in pages if not ASSOCIATED.search(page.description)]


def pyramid(candidates: list[list[TiffPage]]) -> list[Level]:
    """Level 0 from the first of the candidates, and a level from each other one whose factor can be trusted."""
    base = candidates[0][0]
    levels: list[Level] = []
    for pages in sorted(candidates, key=lambda pages: area(pages[0]), reverse=True):
        page = pages[0]
        if levels:
            alike = page.is_tiled == base.is_tiled and same_shape(page, base)
            if not (alike and 0 < page.imagewidth < levels[-1].width) or may_be_padded(page, base):
                continue
        check_size(page.imagewidth, page.imagelength)
        downsample = (base.imagewidth / page.imagewidth, base.imagelength / page.imagelength)
        levels.append(channels_level(pages, downsample) if len(pages) == 3 else page_level(page, downsample))
    return levels


def levels_in_true_colours(levels: list[Level]) -> list[Level]:
    """libvips converts each level of a JPEG 2000 pyramid to YCbCr once more than the level before it."""
    sound = levels[:1]
    for level in levels[1:]:
        if not have_same_colours(level, sound[-1]):
            break
        sound.append(level)
    return sound


def same_shape(page: TiffPage, base: TiffPage) -> bool:
    """Whether one factor gives both of the page's sides, to within rounding."""
    return have_same_shape((page.imagewidth, page.imagelength), (base.imagewidth, base.imagelength))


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
