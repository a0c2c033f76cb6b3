"""Predictions drawn over a small picture of their image or slide."""

from collections.abc import Iterable, Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw
from scipy import ndimage

from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.regions import one_by_one, reduce_level
from slidewise.probes.predict.overlays import keyed_jpeg

Colour = tuple[int, int, int]
MAX_SIDE_PX, LEAST_SIDE_PX = 1600, 400
GREEN, YELLOW, BLUE, BLACK = (0, 200, 80), (255, 220, 0), (0, 120, 255), (0, 0, 0)


class Picture:
    """`extent` is the level-0 size that `pixels` show. All that is drawn is given in level-0 pixels."""

    def __init__(self, pixels: np.ndarray, extent: Iterable[float], side: int = MAX_SIDE_PX) -> None:
        whole = np.array(list(extent), float)
        size = np.maximum(1, whole / whole.max() * np.clip(whole.max(), min(LEAST_SIDE_PX, side), side)).round()
        self.image = Image.fromarray(pixels).resize((int(size[0]), int(size[1])), Image.Resampling.BICUBIC)
        self.zoom, self._marks = size / whole, Image.new("RGBA", self.image.size)
        self._pen = ImageDraw.Draw(self._marks)

    @classmethod
    def of(cls, slide: Slide, side: int = MAX_SIDE_PX) -> "Picture":
        base = slide.levels[0]
        level = [base, *(level for level in slide.levels if max(level.width, level.height) >= side)][-1]
        by = max(1, max(level.width, level.height) // side)
        return cls(reduce_level(level, by, by, one_by_one)[0], (base.width, base.height), side)

    def boxes(self, corners: np.ndarray, colour: Colour, fill: bool = False) -> None:
        for box in (corners * np.tile(self.zoom, 2)).round().tolist():
            if fill:
                self._pen.rectangle(box, fill=(*colour, 110))
            else:
                self._pen.rectangle(box, outline=colour, width=2 if box[2] - box[0] > 8 else 1)

    def polygon(self, polygon: shapely.Polygon, colour: Colour) -> None:
        rings = [shapely.get_coordinates(ring) * self.zoom for ring in shapely.get_rings(polygon)]
        corner = rings[0].min(0).astype(int)
        inside = Image.new("1", (rings[0].max(0).astype(int) - corner + 1).tolist())
        for number, ring in enumerate(rings):
            ImageDraw.Draw(inside).polygon((ring - corner).ravel().tolist(), fill=number == 0)
        self._marks.paste((*colour, 70), tuple(corner.tolist()), inside)
        for ring in rings:
            self._pen.line(ring.ravel().tolist(), colour, 2)

    def mask(self, mask: np.ndarray, colour: Colour, outline: bool = False) -> None:
        """`mask` is (H, W) bool over the whole image, at any size."""
        small = np.asarray(Image.fromarray(mask).resize(self.image.size))
        if outline:
            small = small & ~ndimage.binary_erosion(small, iterations=2, border_value=1)
        self._marks.paste((*colour, 255 if outline else 100), mask=Image.fromarray(small))

    def jpeg(self, key: Sequence[tuple[str, Colour]] = ()) -> bytes:
        (whole := self.image.copy()).paste(self._marks, (0, 0), self._marks)
        return keyed_jpeg(whole, key)
