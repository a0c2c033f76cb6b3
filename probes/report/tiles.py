"""Small pictures of a dataset's tiles, read again from their slides and patches."""

import io
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.images import read_patch
from slidewise.engine.store.records import Record
from slidewise.engine.store.sources import checked_source
from slidewise.probes.cohort.dataset import Origin, Places

SIDE_PX = 192


def pictures(places: Places, rows: Iterable[int]) -> dict[int, bytes]:
    """JPEGs by row. A tile whose source has moved, changed or broken gets none."""
    by_origin = defaultdict(list)
    for row in set(rows):
        by_origin[places.table[row, 0]].append(row)
    found: dict[int, bytes] = {}
    for number, own in by_origin.items():
        with suppress(SlideError):
            found |= _read(places.origins[number], {row: places.table[row, 1:].tolist() for row in own})
    return found


def _read(origin: Origin, corners: dict[int, list[int]]) -> dict[int, bytes]:
    if (record := origin.record) is None:
        return {}
    found = {}
    if origin.patches is not None:
        for row, (number, _) in corners.items():
            with suppress(SlideError):
                found[row] = _jpeg(read_patch(Path(record.source, origin.patches[number])))
        return found
    with open_recorded(record) as slide:
        return {row: _jpeg(read_tile(slide, x, y, origin.tile_level0)) for row, (x, y) in corners.items()}


def open_recorded(record: Record) -> AbstractContextManager[Slide]:
    """The slide that a store's record speaks of. Raises SlideError if it has moved or changed."""
    return open_slide(*checked_source(record).files)


def read_tile(slide: Slide, x: int, y: int, size: tuple[int, int]) -> np.ndarray:
    """(h, w, 3): a level-0 box, from the coarsest level that gives it at least SIDE_PX."""
    fine = [level for level in slide.levels if size[0] / level.downsample[0] >= SIDE_PX]
    level = fine[-1] if fine else slide.levels[0]
    (left, top), (width, height) = (np.rint(np.divide(pair, level.downsample)).astype(int) for pair in ((x, y), size))
    return level.read_box(left, top, width, height, level.read)


def _jpeg(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).resize((SIDE_PX, SIDE_PX)).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()
