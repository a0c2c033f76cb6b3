"""Every other scanner's format, through OpenSlide."""

import math
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from openslide import OpenSlide, OpenSlideError
from tifffile import TiffFile

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Level, Slide, StatedScale, not_brightfield, number, stated, unreadable
from slidewise.engine.slides.planes import plane_warnings

CHUNK_PX = 256  # where OpenSlide names no tile size; a chunk is what one corrupt tile costs at least
MAX_BROKEN_CHUNKS = 500  # each costs a reopening, so a wholly damaged slide would take hours to fail
NDPI_MAGNIFICATION = 65421  # a TIFF tag, negative for the macro image
NDPI_Z_OFFSET = 65424


class Handle:
    """An OpenSlide that is opened anew after an error, since one bad tile makes every later read fail."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slide = OpenSlide(path)
        self.broken: set[tuple[tuple[int, int], int]] = set()

    def read(self, location: tuple[int, int], level: int, size: tuple[int, int]) -> np.ndarray:
        """(h, w, 4) uint8, with the arguments of OpenSlide's `read_region`."""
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
    """A level that OpenSlide paints."""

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
    """A level of an SCN file, where OpenSlide never interpolates."""

    regions: list[list[int]]  # the level-0 x, y, width and height of each scanned area

    def locate(self, x: float, y: float) -> tuple[int, int]:
        """Here it truncates towards the area's corner, so rounding towards that would shift a chunk by a pixel."""
        right = x + self.chunk_width * self.downsample[0]
        bottom = y + self.chunk_height * self.downsample[1]
        for left, top, width, height in self.regions:
            if left < right and x < left + width and top < bottom and y < top + height:
                return math.floor(x) if x < left else math.ceil(x), math.floor(y) if y < top else math.ceil(y)
        return super().locate(x, y)


def scanned_regions(properties: dict[str, str]) -> list[list[int]]:
    """The level-0 x, y, width and height of each scanned area."""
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
    """Open a slide with OpenSlide. `resources` takes the handle."""
    handle = Handle(path)
    resources.callback(handle.close)
    properties = dict(handle.slide.properties)
    if "FLUORESCENCE" in properties.get("mirax.GENERAL.SLIDE_TYPE", ""):
        raise not_brightfield("its metadata says fluorescence")
    levels = [vendor_level(handle, index, properties) for index in range(handle.slide.level_count)]
    if not levels:
        raise SlideError("it holds no image")

    scale = StatedScale(None, "no resolution")
    if "openslide.mpp-x" in properties:
        x, y = (number(properties.get(f"openslide.mpp-{axis}")) for axis in "xy")
        scale = stated(x, y, f"openslide.mpp = {x:.6g} x {y:.6g}")
    profile = handle.slide.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")  # unparsed: it may not be wanted
    doubts = plane_warnings(focal_planes(path, properties), None)
    return Slide(path, properties["openslide.vendor"], levels, scale, profile, doubts, scanned_bounds(properties))


def vendor_level(handle: Handle, index: int, properties: dict[str, str]) -> Level:
    """One of OpenSlide's levels, in chunks of its own tiles where those have a usual size."""
    chunk = [int(properties.get(f"openslide.level[{index}].tile-{side}", 0)) for side in ("width", "height")]
    if not all(128 <= side <= 2048 for side in chunk):
        chunk = [CHUNK_PX, CHUNK_PX]
    width, height = handle.slide.level_dimensions[index]
    factor = handle.slide.level_downsamples[index]
    layout = (width, height, chunk[0], chunk[1], (factor, factor), handle, index)
    if properties["openslide.vendor"] == "leica":
        return LeicaLevel(*layout, scanned_regions(properties))
    return OpenSlideLevel(*layout, interpolated=not factor.is_integer())


def focal_planes(path: Path, properties: dict[str, str]) -> int:
    """How many the file holds. OpenSlide reads the default one, and does not mention the others."""
    vendor = properties["openslide.vendor"]
    if vendor == "leica" or (vendor == "hamamatsu" and "hamamatsu.NoLayers" not in properties):
        with suppress(Exception), TiffFile(path) as file:  # OpenSlide can read the slide, whatever tifffile makes of it
            if vendor == "leica":
                return len({"0", *re.findall(r'<dimension [^>]*\bz="(-?\d+)"', file.pages.first.description)})
            tags = [page.aspage().tags for page in file.pages]
            return len({own.valueof(NDPI_Z_OFFSET, 0) for own in tags if own.valueof(NDPI_MAGNIFICATION, 0) > 0})
    names = ["hamamatsu.NoLayers", "ventana.Z-layers"]
    for name, value in properties.items():
        if name.startswith("mirax.HIERARCHICAL.HIER_") and value == "Microscope focus level":
            names.append(name.replace("_NAME", "_COUNT"))
    return max((int(properties[name]) for name in names if properties.get(name, "").isdecimal()), default=1)
