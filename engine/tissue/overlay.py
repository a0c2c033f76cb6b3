"""The picture that shows which tiles of a slide were kept."""

import io

import numpy as np
from PIL import Image, ImageDraw

from slidewise.engine.tissue.tiling import Tiling

MAX_SIDE_PX = 1200
MAX_ZOOM = 3
KEPT = (0, 130, 60)
# The line around all kept tiles, from the inside out: bright for dark tissue, then dark for glass.
BORDER = ((50, 255, 50), (50, 255, 50), (50, 255, 50), (0, 50, 0))
REMOVED = (255, 150, 0)
UNREADABLE = (220, 0, 0)
MIN_OUTLINE_PX = 6  # smaller tiles are tinted, since outlines would hide the tissue


def draw_overlay(tiling: Tiling, dropped: np.ndarray) -> bytes:
    """A JPEG: kept tiles green, ink and coverslip edges orange, the `dropped` tiles, (N,) bool, red."""
    overview = tiling.overview
    grid = tiling.grid
    picture = Image.fromarray(overview.pixels)
    zoom = min(MAX_SIDE_PX / max(picture.size), MAX_ZOOM)
    size = (max(1, round(picture.width * zoom)), max(1, round(picture.height * zoom)))
    factors = np.divide(size, picture.size) / overview.downsample
    picture = picture.resize(size, Image.Resampling.BILINEAR)

    marks = Image.new("RGBA", size)
    marks.paste((*REMOVED, 170), mask=Image.fromarray(tiling.removed).resize(size))
    draw = ImageDraw.Draw(marks)
    boxes = np.rint(np.hstack([grid.coords * factors, (grid.coords + grid.tile_level0) * factors])).astype(int)
    outlined = grid.tile_level0[0] * factors[0] >= MIN_OUTLINE_PX
    kept = np.zeros(size[::-1], bool)
    for box in boxes[~dropped].tolist():
        left, top, right, bottom = box
        kept[top : bottom + 1, left : right + 1] = True
        if outlined:
            draw.rectangle(box, outline=(*KEPT, 220))
        else:
            draw.rectangle(box, fill=(*KEPT, 90))
    for box in boxes[dropped].tolist():
        draw.rectangle(box, fill=(*UNREADABLE, 150))
    picture.paste(marks, mask=marks)
    for colour in BORDER:
        wider = grown(kept)
        picture.paste(colour, mask=Image.fromarray(wider & ~kept))
        kept = wider

    out = io.BytesIO()
    picture.save(out, "JPEG", quality=85, comment=b"Slidewise")
    return out.getvalue()


def grown(mask: np.ndarray) -> np.ndarray:
    """An (H, W) bool mask with one more pixel on every side."""
    taller = mask.copy()
    taller[1:] |= mask[:-1]
    taller[:-1] |= mask[1:]
    wider = taller.copy()
    wider[:, 1:] |= taller[:, :-1]
    wider[:, :-1] |= taller[:, 1:]
    return wider
