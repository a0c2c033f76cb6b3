"""Every other scanner's format, through OpenSlide."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from openslide import OpenSlide, OpenSlideError

from slidewise.engine.errors import SlideError
from slidewise.engine.slides.base import Level, Slide, StatedScale, not_brightfield, number, stated

CHUNK_PX = 512


class Handle:
    """An OpenSlide that is opened anew after an error, since one bad tile makes every later read fail."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slide = OpenSlide(path)

    def read(self, location: tuple[int, int], level: int, size: tuple[int, int]) -> np.ndarray:
        try:
            return np.asarray(self.slide.read_region(location, level, size))
        except OpenSlideError:
            fresh = OpenSlide(self.path)  # the error may have been another thread's tile
        try:
            pixels = np.asarray(fresh.read_region(location, level, size))
        except OpenSlideError as error:
            raise ValueError(error) from error
        self.slide = fresh
        return pixels

    def close(self) -> None:
        self.slide.close()


@dataclass(eq=False)
class OpenSlideLevel(Level):
    handle: Handle
    number: int

    def decode(self, index: int) -> np.ndarray:
        x, y = (round(at * factor) for at, factor in zip(self.origin(index), self.downsample, strict=True))
        return self.handle.read((x, y), self.number, (self.chunk_width, self.chunk_height))


def open_vendor(path: Path, resources: ExitStack) -> Slide:
    handle = Handle(path)
    resources.callback(handle.close)
    slide, properties = handle.slide, dict(handle.slide.properties)
    if "FLUORESCENCE" in properties.get("mirax.GENERAL.SLIDE_TYPE", ""):
        raise not_brightfield("its metadata says fluorescence")

    levels: list[Level] = []
    for index, (size, factor) in enumerate(zip(slide.level_dimensions, slide.level_downsamples, strict=True)):
        width, height = (
            int(properties.get(f"openslide.level[{index}].tile-{side}", 0)) for side in ("width", "height")
        )
        if not (128 <= width <= 2048 and 128 <= height <= 2048):
            width = height = CHUNK_PX
        levels.append(OpenSlideLevel(*size, width, height, (factor, factor), handle, index))
    if not levels:
        raise SlideError("it holds no image")

    x, y = (properties.get(f"openslide.mpp-{axis}") for axis in "xy")
    scale = StatedScale(None, "no resolution")
    if x is not None:
        scale = stated(number(x), number(y), f"openslide.mpp = {number(x):.6g} x {number(y):.6g}")
    profile = slide.color_profile.tobytes() if slide.color_profile else None
    return Slide(path, properties["openslide.vendor"], levels, scale, profile)
