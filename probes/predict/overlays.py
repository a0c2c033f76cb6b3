"""Paint a value or a class for each tile over a small picture of the slide."""

import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from matplotlib import colormaps
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.regions import one_by_one, reduce_level
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.store.records import Record
from slidewise.probes.predict.geojson import class_colours
from slidewise.probes.report.figures import short
from slidewise.probes.report.tiles import open_recorded
from slidewise.probes.scoring.metrics import ranks

SIDE_PX, OPACITY, KEY_LINE_PX, KEY_ENTRIES, MIN_WIDTH_PX = 1600, 0.55, 22, 12, 280
HEAT = colormaps["coolwarm"]


def attention_shades(attention: np.ndarray) -> np.ndarray:
    """Each tile's rank in its bag, from 0 to 1: attention itself spans many orders of magnitude."""
    return (ranks(attention) - 0.5) / len(attention)


class Canvas:
    """A slide's picture, or plain white where its file has moved, and where its tiles lie on that.

    The tiles' edges cut the picture into cells of one colour each, which are far fewer than its pixels.
    """

    def __init__(self, file: SlideFeatures, record: Record | None, side_px: int = SIDE_PX) -> None:
        attrs, corners = file.attrs, np.asarray(file.coords)
        extent = np.array([attrs["level0_width"], attrs["level0_height"]])
        width, height = np.ceil(extent * min(1, side_px / extent.max())).astype(int).tolist()
        tissue = _thumbnail(record, width, height) if record else None
        self.has_tissue, self._picture = tissue is not None, tissue or Image.new("L", (width, height), "white")
        factors = (width, height) / extent
        starts = np.minimum(np.rint(corners * factors), (width - 1, height - 1)).astype(int)
        ends = np.maximum(np.rint((corners + tile_level0(attrs)) * factors).astype(int), starts + 1)
        (self._widths, left, across), (self._heights, top, down) = map(_cut, starts.T, ends.T, (width, height))
        covers = across * down
        self._tiles = tiles = np.repeat(np.arange(len(covers)), covers)  # each tile once for each cell that it covers
        row, column = np.divmod(np.arange(len(tiles)) - (covers.cumsum() - covers)[tiles], across[tiles])
        self._cells = (top[tiles] + row) * len(self._widths) + left[tiles] + column
        self._counts = np.bincount(self._cells, minlength=len(self._heights) * len(self._widths))

    def heatmap(self, shades: np.ndarray) -> bytes:
        """A JPEG of (N,) values from 0 to 1."""
        key = {"most attended": HEAT(1.0, bytes=True)[:3], "least attended": HEAT(0.0, bytes=True)[:3]}
        return self._paint(HEAT(self._spread(shades), bytes=True)[:, :3], key)

    def class_map(self, probabilities: np.ndarray, classes: tuple[str, ...]) -> bytes:
        """A JPEG of the likeliest class, from (N, classes)."""
        best, codes = np.zeros(len(self._counts)), np.zeros(len(self._counts), int)
        for code, column in enumerate(probabilities.T):
            mean = self._spread(column)
            codes[mean > best], best = code, np.maximum(best, mean)
        areas = np.outer(self._heights, self._widths).ravel() * (self._counts > 0)
        colours, counts = class_colours(len(classes)), np.bincount(codes, areas, len(classes))
        shown = sorted(np.argsort(-counts, kind="stable")[:KEY_ENTRIES])
        return self._paint(colours[codes], {classes[code]: colours[code] for code in shown})

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """Each cell's mean over the tiles that cover it, so that overlap leaves no seam."""
        return np.bincount(self._cells, values[self._tiles], len(self._counts)) / self._counts.clip(1)

    def _paint(self, colours: np.ndarray, key: dict) -> bytes:
        """Over the tissue in grey, since a stain's colour would be taken for a value."""
        picture = self._picture.convert("RGB")
        cells = np.column_stack([colours, (self._counts > 0) * np.uint8(255 * OPACITY)])
        pixels = cells.reshape(len(self._heights), -1, 4).repeat(self._widths, 1).repeat(self._heights, 0)
        picture.paste(layer := Image.fromarray(pixels), mask=layer)
        return keyed_jpeg(picture, list(key.items()))


def keyed_jpeg(picture: Image.Image, key: Sequence[tuple[str, Sequence[int]]]) -> bytes:
    """`key` names colours, below the picture."""
    (width, height), key = picture.size, key[:KEY_ENTRIES]
    size = (max(width, MIN_WIDTH_PX), height + KEY_LINE_PX * len(key) + 6) if key else picture.size
    (whole := Image.new("RGB", size, "white")).paste(picture)
    draw, font = ImageDraw.Draw(whole), ImageFont.truetype(findfont("DejaVu Sans"), 13)
    for line, (name, colour) in enumerate(key):
        top = height + 6 + KEY_LINE_PX * line
        draw.rectangle((6, top, 21, top + 15), tuple(map(int, colour)))
        draw.text((28, top), short(name), "black", font)
    whole.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()


def _cut(starts: np.ndarray, ends: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one axis: the cells' sizes, each tile's first cell, and its number of cells."""
    starts, ends = starts.clip(0, length), ends.clip(0, length)
    edges = np.unique(np.r_[0, starts, ends, length])
    return np.diff(edges), (first := edges.searchsorted(starts)), edges.searchsorted(ends) - first


def _thumbnail(record: Record, width: int, height: int) -> Image.Image | None:
    with suppress(SlideError), open_recorded(record) as slide:
        level = [slide.levels[0], *(level for level in slide.levels if level.width >= width)][-1]
        pixels, _ = reduce_level(level, max(1, level.width // width), max(1, level.height // height), one_by_one)
        return Image.fromarray(pixels).convert("L").resize((width, height), Image.Resampling.BILINEAR)
    return None
