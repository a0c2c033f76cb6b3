"""The one painter of predictions: heatmaps, class maps, boxes and outlines over a small picture of a slide."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import numpy as np
import scipy
import shapely
import simplejpeg
from matplotlib import colormaps
from PIL import Image, ImageDraw

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record
from slidewise.engine.store.sources import checked_source
from slidewise.probes.report.key import Colour, draw_key
from slidewise.probes.report.palette import class_colours
from slidewise.probes.scoring.metrics import ranks

Size = tuple[int, int]  # width and height

MAX_SIDE_PX = 1600
MIN_SIDE_PX = 400  # a smaller image is enlarged, so that the marks do not hide it
TILE_OPACITY = 0.55
TISSUE_GREY = 160
JPEG_QUALITY = 85
WHITE = 255
HEAT = colormaps["coolwarm"]
COLDEST, HOTTEST = HEAT([0.0, 1.0], bytes=True)  # its first call fills its table, which threads must not do at once
GREEN = (0, 200, 80)
YELLOW = (255, 220, 0)
BLUE = (0, 120, 255)
BLACK = (0, 0, 0)


def attention_ranks(attention: np.ndarray) -> np.ndarray:
    """Each tile's rank in its bag, from 0 to 1. Attention itself spans too many orders of magnitude to paint."""
    return (ranks(attention) - 0.5) / len(attention)


def picture_size(extent: Size, side_px: int) -> Size:
    """The overlay's size for a slide of `extent` level-0 pixels, with at most `side_px` on its longer side."""
    longer = np.clip(max(extent), min(MIN_SIDE_PX, side_px), side_px)
    width, height = (max(1, round(side * longer / max(extent))) for side in extent)
    return width, height


class Overlay:
    """A small picture to paint on. Everything that is painted is placed in the slide's level-0 pixels.

    Args:
        picture: The whole slide or image, or None for a white background.
        extent: Its width and height in level-0 pixels.
        side_px: The greatest length of the overlay's longer side.
    """

    def __init__(self, picture: Image.Image | None, extent: Size, side_px: int = MAX_SIDE_PX) -> None:
        self.size = picture_size(extent, side_px)
        self.has_tissue = picture is not None
        self.key: dict[str, Colour] = {}  # shown below the picture
        if picture is None:
            self._picture = np.broadcast_to(np.uint8(WHITE), (*self.size[::-1], 3))
        else:
            self._picture = np.asarray(picture.resize(self.size, Image.Resampling.BICUBIC).convert("RGB"))
        self._zoom = np.divide(self.size, extent)
        self._layer: Image.Image | None = None

    @property
    def _marks(self) -> Image.Image:
        """The clear layer that takes outlines and tints. It is made when the first is drawn."""
        if self._layer is None:
            self._layer = Image.new("RGBA", self.size)
        return self._layer

    @classmethod
    def of_slide(cls, slide: Slide, side_px: int = MAX_SIDE_PX) -> Self:
        """An overlay on an open slide."""
        return cls(slide.thumbnail(side_px), (slide.width, slide.height), side_px)

    @classmethod
    def of_stored(
        cls, file: SlideFeatures, record: Record | None, reader: SlideReader, side_px: int = MAX_SIDE_PX
    ) -> Self:
        """An overlay on the slide of a feature file. It is white if the slide has moved, changed or cannot be read."""
        picture = None
        if record:
            with suppress(SlideError):
                picture = reader.call(checked_source(record).files, Slide.thumbnail, side_px)
        return cls(picture, (int(file.attrs["level0_width"]), int(file.attrs["level0_height"])), side_px)

    def heatmap(self, corners: np.ndarray, tile_size: Size, values: np.ndarray) -> None:
        """Paint the (N,) attention ranks of the tiles whose top left corners are `corners`, (N, 2)."""
        cells = _Cells(corners, tile_size, self._zoom, self.size)
        self._paint_cells(cells, HEAT(cells.mean(values), bytes=True)[:, :3])
        self.key = {"most attended": _colour(HOTTEST), "least attended": _colour(COLDEST)}

    def class_map(
        self, corners: np.ndarray, tile_size: Size, probabilities: np.ndarray, classes: Sequence[str]
    ) -> None:
        """Paint the likeliest class of the tiles at `corners`, from their (N, classes) probabilities."""
        cells = _Cells(corners, tile_size, self._zoom, self.size)
        highest = np.zeros(len(cells.counts))
        codes = np.zeros(len(cells.counts), int)
        for code, column in enumerate(probabilities.T):
            mean = cells.mean(column)
            codes[mean > highest] = code
            highest = np.maximum(highest, mean)
        colours = class_colours(len(classes))
        self._paint_cells(cells, colours[codes])
        self.key = dict(zip(classes, map(_over_tissue, colours), strict=True))

    def boxes(self, corners: np.ndarray, colour: Colour) -> None:
        """Outline boxes, given as (N, 4) x1, y1, x2, y2."""
        pen = ImageDraw.Draw(self._marks)
        for box in (corners * np.tile(self._zoom, 2)).round().tolist():
            pen.rectangle(box, outline=colour, width=2 if box[2] - box[0] > 8 else 1)

    def class_boxes(self, corners: np.ndarray, codes: np.ndarray, classes: Sequence[str]) -> None:
        """Outline each box in the colour of its class. A lone class is green, and needs no key."""
        if len(classes) == 1:
            self.boxes(corners, GREEN)
            return
        self.key = dict(zip(classes, map(_colour, class_colours(len(classes))), strict=True))
        for code, colour in enumerate(self.key.values()):
            self.boxes(corners[codes == code], colour)

    def polygon(self, polygon: shapely.Polygon, colour: Colour) -> None:
        """Outline a polygon and tint its inside, but not its holes."""
        rings = [shapely.get_coordinates(ring) * self._zoom for ring in shapely.get_rings(polygon)]
        corner = rings[0].min(0).astype(int)
        inside = Image.new("1", (rings[0].max(0).astype(int) - corner + 1).tolist())
        for number, ring in enumerate(rings):
            ImageDraw.Draw(inside).polygon((ring - corner).ravel().tolist(), fill=number == 0)
        self._marks.paste((*colour, 70), tuple(corner.tolist()), inside)
        for ring in rings:
            ImageDraw.Draw(self._marks).line(ring.ravel().tolist(), colour, 2)

    def mask(self, mask: np.ndarray, colour: Colour, outline: bool = False) -> None:
        """Tint, or only outline, an (H, W) bool mask that covers the whole image at any size."""
        small = np.asarray(Image.fromarray(mask).resize(self.size))
        if outline:
            small = small & ~scipy.ndimage.binary_erosion(small, iterations=2, border_value=1)
        self._marks.paste((*colour, 255 if outline else 100), mask=Image.fromarray(small))

    def jpeg(self) -> bytes:
        """The picture with all that has been painted, and the key below it."""
        width, height = self.size
        key = draw_key(self.key, width) if self.key else Image.new("RGB", (width, 0))
        whole = np.empty((height + key.height, key.width, 3), np.uint8)
        whole[:height, :width] = self._picture if self._layer is None else _laid_over(self._picture, self._layer)
        whole[:height, width:] = WHITE
        whole[height:] = np.asarray(key).reshape(key.height, key.width, 3)
        return simplejpeg.encode_jpeg(whole, JPEG_QUALITY, colorsubsampling="420", fastdct=False)

    def _paint_cells(self, cells: "_Cells", colours: np.ndarray) -> None:
        """The tissue turns grey, since a stain's colour would be taken for a value."""
        opacity = (cells.counts > 0) * np.uint8(255 * TILE_OPACITY)
        rgba = np.column_stack([colours, opacity]).reshape(len(cells.heights), -1, 4)
        if self.has_tissue:
            self._picture = np.asarray(Image.fromarray(self._picture).convert("L"))
            self._marks.paste(Image.fromarray(cells.to_pixels(rgba)))
        else:  # a cell is then of one colour, which is mixed once
            white = np.full(rgba.shape[:2], WHITE, np.uint8)
            self._picture = cells.to_pixels(_laid_over(white, Image.fromarray(rgba)))


def _laid_over(picture: np.ndarray, layer: Image.Image) -> np.ndarray:
    """(H, W, 3): a grey or coloured picture, seen through an RGBA layer."""
    mixed = Image.fromarray(picture).convert("RGB")
    mixed.paste(layer, mask=layer)
    return np.asarray(mixed)


class _Cells:
    """The tiles' edges cut a picture into cells of one colour each, which are far fewer than its pixels."""

    def __init__(self, corners: np.ndarray, tile_size: Size, zoom: np.ndarray, size: Size) -> None:
        starts = np.minimum(np.rint(corners * zoom), np.subtract(size, 1)).astype(int)
        ends = np.maximum(np.rint((corners + tile_size) * zoom).astype(int), starts + 1)
        self.widths, left, across = _cut(starts[:, 0], ends[:, 0], size[0])
        self.heights, top, down = _cut(starts[:, 1], ends[:, 1], size[1])
        covered = across * down
        tiles = np.repeat(np.arange(len(covered)), covered)  # each tile once for each cell that it covers
        within_tile = np.arange(len(tiles)) - (covered.cumsum() - covered)[tiles]
        row, column = np.divmod(within_tile, across[tiles])
        self._tiles = tiles
        self._cells = (top[tiles] + row) * len(self.widths) + left[tiles] + column
        self.counts = np.bincount(self._cells, minlength=len(self.heights) * len(self.widths))

    def to_pixels(self, values: np.ndarray) -> np.ndarray:
        """(rows, columns, channels) of cells -> (H, W, channels)."""
        return values.repeat(self.widths, 1).repeat(self.heights, 0)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Each cell's mean over the tiles that cover it, so that overlapping tiles leave no seam."""
        return np.bincount(self._cells, values[self._tiles], len(self.counts)) / self.counts.clip(1)


def _cut(starts: np.ndarray, ends: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one axis: the cells' sizes, each tile's first cell, and each tile's number of cells."""
    starts = starts.clip(0, length)
    ends = ends.clip(0, length)
    edges = np.unique(np.r_[0, starts, ends, length])
    first = edges.searchsorted(starts)
    return np.diff(edges), first, edges.searchsorted(ends) - first


def _colour(channels: Sequence[float] | np.ndarray) -> Colour:
    return int(channels[0]), int(channels[1]), int(channels[2])


def _over_tissue(colour: np.ndarray) -> Colour:
    """How a painted tile of this colour looks, which is what a reader compares with the key."""
    return _colour(TILE_OPACITY * colour + (1 - TILE_OPACITY) * TISSUE_GREY)
