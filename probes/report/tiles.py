"""Small pictures of a dataset's tiles, read again from their slides and patch files in a supervised process."""

import io
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from PIL import Image

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.images import read_patch
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.sources import checked_source
from slidewise.probes.cohort.dataset import Origin, Places

SIZE_PX = (192, 192)


def tile_pictures(places: Places, rows: Iterable[int], reader: SlideReader) -> dict[int, bytes]:
    """A JPEG for each of these rows. A tile gets none if its source has moved, changed or cannot be read."""
    jpegs = {}
    for row in sorted(set(rows)):  # a slide's rows are adjacent, so each slide is opened once
        origin, x, y = places.table[row].tolist()
        with suppress(SlideError):
            buffer = io.BytesIO()
            _read(places.origins[origin], x, y, reader).save(buffer, "JPEG", quality=85)
            jpegs[row] = buffer.getvalue()
    return jpegs


def _read(origin: Origin, x: int, y: int, reader: SlideReader) -> Image.Image:
    """For a patch, `x` is its number."""
    if origin.record is None:
        raise SlideError("the store does not record its source")
    if origin.patches is not None:
        pixels = reader.worker.call(read_patch, Path(origin.record.source, origin.patches[x]))
        return Image.fromarray(pixels).resize(SIZE_PX)
    if origin.lacks_coords:
        raise SlideError("it was imported without coordinates")
    files = checked_source(origin.record).files
    return reader.call(files, partial(Slide.read_region, size=SIZE_PX), x, y, *origin.tile_level0)
