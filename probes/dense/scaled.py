"""An image or a slide as one picture at a model's scale, of which any part can be read in bounded memory."""

import numpy as np

from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.regions import RegionReader
from slidewise.engine.tissue.scale import Scale, choose_level


class ScaledImage:
    """A slide, resized to a model's scale. Stored tiles that do not decode are white, and listed in `reader.broken`.

    Args:
        slide: The open slide or image.
        scale: Its own scale. Without one, level 0 is read as it is.
        mpp: The model's microns per pixel.
    """

    def __init__(self, slide: Slide, scale: Scale | None, mpp: float | None) -> None:
        self.slide = slide
        self.level = slide.levels[choose_level(slide, scale, mpp) if scale and mpp else 0]
        self.reader = RegionReader(self.level, skip_damage=True)
        self.width, self.height = scaled_size((slide.width, slide.height), scale, mpp)
        self.downsample = np.divide((slide.width, slide.height), (self.width, self.height))  # from level 0, in x and y

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """(height, width, 3) uint8, cut at the picture's edges. Neighbouring parts join without a seam."""
        width = min(width, self.width - x)
        height = min(height, self.height - y)
        step_x, step_y = self.downsample / self.level.downsample
        if step_x == step_y == 1:
            return self.reader.read(x, y, width, height)
        right = min((x + width) * step_x, self.level.width)
        bottom = min((y + height) * step_y, self.level.height)
        box = (min(x * step_x, right), min(y * step_y, bottom), right, bottom)
        return self.reader.read_resized(box, (width, height))


def scaled_size(size: tuple[int, int], scale: Scale | None, mpp: float | None) -> tuple[int, int]:
    """The width and height that an image of `size` and `scale` has at `mpp` microns per pixel."""
    if scale is None or mpp is None:
        return size
    width, height = (max(1, round(side * own / mpp)) for side, own in zip(size, scale.mpp, strict=True))
    return width, height
