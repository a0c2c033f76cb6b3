"""Paint a value or a class for each tile over a small picture of the slide."""

import io
from contextlib import suppress

import numpy as np
from matplotlib import colormaps
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont
from scipy.stats import rankdata

from slidewise.engine.errors import SlideError
from slidewise.engine.overview import one_by_one, reduce_level
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record
from slidewise.probes.predict.geojson import class_colours
from slidewise.probes.report.figures import short
from slidewise.probes.report.tiles import open_recorded

SIDE_PX, OPACITY, KEY_LINE_PX, KEY_ENTRIES, MIN_WIDTH_PX = 1600, 0.55, 22, 12, 280
HEAT = colormaps["coolwarm"]


def tile_size(file: SlideFeatures) -> tuple[int, int]:
    """In level-0 pixels."""
    attrs = file.attrs
    return int(attrs["patch_size_level0"]), int(attrs.get("patch_height_level0", attrs["patch_size_level0"]))


def attention_shades(attention: np.ndarray) -> np.ndarray:
    """Each tile's rank in its bag, from 0 to 1: attention itself spans many orders of magnitude."""
    return (rankdata(attention) - 0.5) / len(attention)


class Canvas:
    """A slide's picture, or plain white where its file has moved, and where its tiles lie on that."""

    def __init__(self, file: SlideFeatures, record: Record | None, side_px: int = SIDE_PX) -> None:
        attrs, corners = file.attrs, np.asarray(file.coords)
        extent = np.array([attrs["level0_width"], attrs["level0_height"]])
        width, height = np.ceil(extent * min(1, side_px / extent.max())).astype(int).tolist()
        tissue = _thumbnail(record, width, height) if record else None
        self.has_tissue, self._picture = tissue is not None, tissue or Image.new("RGB", (width, height), "white")
        factors = (width, height) / extent
        starts = np.minimum(np.rint(corners * factors), (width - 1, height - 1)).astype(int)
        ends = np.maximum(np.rint((corners + tile_size(file)) * factors).astype(int), starts + 1)
        self._boxes = np.hstack([starts, ends]).tolist()

    def heatmap(self, shades: np.ndarray) -> bytes:
        """A JPEG of (N,) values from 0 to 1."""
        mean, covered = self._spread(shades)
        key = {"most attended": HEAT(1.0, bytes=True)[:3], "least attended": HEAT(0.0, bytes=True)[:3]}
        return self._paint(HEAT(mean, bytes=True)[..., :3], covered, key)

    def class_map(self, probabilities: np.ndarray, classes: tuple[str, ...]) -> bytes:
        """A JPEG of the likeliest class, from (N, classes)."""
        best, codes = np.zeros(self._picture.size[::-1], np.float32), np.zeros(self._picture.size[::-1], int)
        for code, column in enumerate(probabilities.T):
            mean, covered = self._spread(column)
            codes[mean > best], best = code, np.maximum(best, mean)
        colours, counts = class_colours(len(classes)), np.bincount(codes[covered], minlength=len(classes))
        shown = sorted(np.argsort(-counts, kind="stable")[:KEY_ENTRIES])
        return self._paint(colours[codes], covered, {classes[code]: colours[code] for code in shown})

    def _spread(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's mean over the tiles that cover it, so that overlap leaves no seam; and where any does."""
        sums, counts = np.zeros((2, *self._picture.size[::-1]), np.float32)
        for (left, top, right, bottom), value in zip(self._boxes, values.tolist(), strict=True):
            sums[top:bottom, left:right] += value
            counts[top:bottom, left:right] += 1
        return sums / counts.clip(1), counts > 0

    def _paint(self, colours: np.ndarray, covered: np.ndarray, key: dict) -> bytes:
        """Over the tissue in grey, since a stain's colour would be taken for a value."""
        width, height = self._picture.size
        picture = Image.new("RGB", (max(width, MIN_WIDTH_PX), height + KEY_LINE_PX * len(key) + 6), "white")
        picture.paste(self._picture.convert("L"))
        mask = Image.fromarray(covered * np.uint8(255 * OPACITY))
        picture.paste(Image.fromarray(np.ascontiguousarray(colours)), mask=mask)
        draw, font = ImageDraw.Draw(picture), ImageFont.truetype(findfont("DejaVu Sans"), 13)
        for line, (name, colour) in enumerate(key.items()):
            top = height + 6 + KEY_LINE_PX * line
            draw.rectangle((6, top, 21, top + 15), tuple(map(int, colour)))
            draw.text((28, top), short(name), "black", font)
        picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
        return buffer.getvalue()


def _thumbnail(record: Record, width: int, height: int) -> Image.Image | None:
    with suppress(SlideError), open_recorded(record) as slide:
        level = [slide.levels[0], *(level for level in slide.levels if level.width >= width)][-1]
        pixels, _ = reduce_level(level, max(1, level.width // width), max(1, level.height // height), one_by_one)
        return Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    return None
