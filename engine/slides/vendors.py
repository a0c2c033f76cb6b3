"""Every other scanner's format, through OpenSlide."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from openslide import OpenSlide, OpenSlideError

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Level, Slide, StatedScale, not_brightfield, number, stated, unreadable

CHUNK_PX = 256  # where OpenSlide names no tile size; a chunk is what one corrupt tile costs at least
MAX_BROKEN_CHUNKS = 500  # each costs a reopening, so a wholly damaged slide would take hours to fail


class Handle:
    """An OpenSlide that is opened anew after an error, since one bad tile makes every later read fail."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slide = OpenSlide(path)
        self.broken: set[tuple[tuple[int, int], int]] = set()

    def read(self, location: tuple[int, int], level: int, size: tuple[int, int]) -> np.ndarray:
        try:
            return np.asarray(self.slide.read_region(location, level, size))
        except OpenSlideError:
            fresh = self.reopen()  # the error may have been another thread's tile
        try:
            pixels = np.asarray(fresh.read_region(location, level, size))
        except OpenSlideError as error:
            self.broken.add((location, level))
            if len(self.broken) > MAX_BROKEN_CHUNKS:
                raise SlideError(f"it is damaged: over {MAX_BROKEN_CHUNKS} regions cannot be read ({error})") from error
            raise
        self.slide = fresh
        return pixels

    def reopen(self) -> OpenSlide:
        try:
            return OpenSlide(self.path)
        except OpenSlideError as error:
            raise unreadable(error) from error

    def close(self) -> None:
        self.slide.close()


@dataclass(eq=False)
class OpenSlideLevel(Level):
    handle: Handle
    number: int

    def decode(self, index: int) -> np.ndarray:
        x, y = (at * factor for at, factor in zip(self.origin(index), self.downsample, strict=True))
        return self.handle.read(self.locate(x, y), self.number, (self.chunk_width, self.chunk_height))

    def locate(self, x: float, y: float) -> tuple[int, int]:
        """OpenSlide takes only whole level-0 pixels, and interpolates across what is left over."""
        return round(x), round(y)


@dataclass(eq=False)
class LeicaLevel(OpenSlideLevel):
    regions: list[list[int]]  # the level-0 x, y, width and height of each scanned area

    def locate(self, x: float, y: float) -> tuple[int, int]:
        """Here it truncates towards the area's corner, so rounding towards that would shift a chunk by a pixel."""
        right, bottom = x + self.chunk_width * self.downsample[0], y + self.chunk_height * self.downsample[1]
        for left, top, width, height in self.regions:
            if left < right and x < left + width and top < bottom and y < top + height:
                return math.floor(x) if x < left else math.ceil(x), math.floor(y) if y < top else math.ceil(y)
        return super().locate(x, y)


def scanned_regions(properties: dict[str, str]) -> list[list[int]]:
    names = [key.removesuffix("x") for key in properties if key.startswith("openslide.region[") and key.endswith(".x")]
    return [[int(properties[name + side]) for side in ("x", "y", "width", "height")] for name in names]


def scanned_bounds(properties: dict[str, str]) -> tuple[int, int, int, int] | None:
    """The level-0 x, y, width and height of all that was scanned, where the file states them."""
    names = [f"openslide.bounds-{side}" for side in ("x", "y", "width", "height")]
    if not all(name in properties for name in names):
        return None
    x, y, width, height = (int(properties[name]) for name in names)
    return x, y, width, height


def open_vendor(path: Path, resources: ExitStack) -> Slide:
    handle = Handle(path)
    resources.callback(handle.close)
    slide, properties = handle.slide, dict(handle.slide.properties)
    if "FLUORESCENCE" in properties.get("mirax.GENERAL.SLIDE_TYPE", ""):
        raise not_brightfield("its metadata says fluorescence")

    vendor = properties["openslide.vendor"]
    levels: list[Level] = []
    for index, (size, factor) in enumerate(zip(slide.level_dimensions, slide.level_downsamples, strict=True)):
        width, height = (
            int(properties.get(f"openslide.level[{index}].tile-{side}", 0)) for side in ("width", "height")
        )
        if not (128 <= width <= 2048 and 128 <= height <= 2048):
            width = height = CHUNK_PX
        layout = (size[0], size[1], width, height, (factor, factor), handle, index)
        levels.append(
            LeicaLevel(*layout, scanned_regions(properties)) if vendor == "leica" else OpenSlideLevel(*layout)
        )
    if not levels:
        raise SlideError("it holds no image")

    x, y = (properties.get(f"openslide.mpp-{axis}") for axis in "xy")
    scale = StatedScale(None, "no resolution")
    if x is not None:
        scale = stated(number(x), number(y), f"openslide.mpp = {number(x):.6g} x {number(y):.6g}")
    profile = slide.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")  # unparsed, as it may not be wanted
    return Slide(path, vendor, levels, scale, profile, bounds=scanned_bounds(properties))
