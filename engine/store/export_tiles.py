"""Write chosen tiles of a store as PNG files, `<slide id>/<x>_<y>.png`."""

import io
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.run_folder import Staging
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.core.tables import Column, Row, TableSource, read_table
from slidewise.engine.inputs import columns
from slidewise.engine.inputs.source import without_suffix
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import Store

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_ENCODERS = 4  # threads that compress pictures while the next are read
PICTURES_AT_ONCE = 32
QUICK_COMPRESSION = 1  # higher levels take twice as long, and tissue hardly shrinks


def to_tiles(
    store: Store, slides: list[SlideFeatures], staging: Staging, table: TableSource | None, per_slide: int | None
) -> int:
    """Write the tiles in `table`, or else all, but at most `per_slide` of each slide. Returns the number of slides."""
    from slidewise.engine.slides.supervised import SlideReader

    listed = None if table is None else _listed_rows(table, slides)
    chosen = [slide for slide in slides if listed is None or slide.id in listed]
    threads = min(MAX_ENCODERS, usable_cores())
    with SlideReader() as reader, ThreadPoolExecutor(threads) as encoders:
        reader.start()
        from slidewise.engine.store.tiles import stored_pictures  # while the child starts

        def started() -> Iterator[tuple[str, Future[bytes]]]:
            for slide in chosen:
                coords = slide.placed_coords()
                rows = np.arange(len(slide)) if listed is None else listed[slide.id]
                if per_slide is not None and len(rows) > per_slide:
                    rng = np.random.default_rng(zlib.crc32(os.fsencode(slide.id)))
                    rows = np.sort(rng.choice(rows, per_slide, replace=False))
                pictures = stored_pictures(slide, store.record(slide.id), rows.tolist(), opener=reader.open)
                for (x, y), picture in zip(coords[rows].tolist(), pictures, strict=True):
                    yield f"{slide.id}/{x}_{y}.png", encoders.submit(_as_png, picture)

        remaining = started()
        while batch := list(islice(remaining, PICTURES_AT_ONCE)):
            for name, png in batch:
                with staging.open(name) as file:
                    file.write(png.result())
    return len(chosen)


def _as_png(picture: "Image") -> bytes:
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=QUICK_COMPRESSION)
    return png.getvalue()


def _listed_rows(source: TableSource, slides: list[SlideFeatures]) -> dict[str, np.ndarray]:
    """By slide id, the rows whose corners the table lists."""
    table = read_table(source, columns.X, wanted=(*columns.Y, *columns.SLIDE))
    x, y, of_slide = (table.find(*names) for names in (columns.X, columns.Y, columns.SLIDE))
    if x is None or y is None:
        raise SlidewiseError(f"{table.name} needs the columns x and y: each tile's top left corner, in level-0 pixels.")
    if of_slide is None and len(slides) > 1:
        raise SlidewiseError(f"{table.name} has no column slide_id. Add one, or name the slide with --slide.")
    if not len(table):
        raise SlidewiseError(f"{table.name} lists no tiles.")

    by_id = {slide.id: slide for slide in slides}
    lines: dict[str, list[Row]] = defaultdict(list)
    for line in table:
        name = line[of_slide] if of_slide else slides[0].id
        slide_id = name if name in by_id else without_suffix(name)
        if slide_id not in by_id:
            raise SlidewiseError(f"{line.place}: {name!r} is none of the slides that are being exported.")
        lines[slide_id].append(line)
    return {slide_id: _rows_at(by_id[slide_id], own, x, y) for slide_id, own in lines.items()}


def _rows_at(slide: SlideFeatures, lines: list[Row], x: Column, y: Column) -> np.ndarray:
    from slidewise.engine.slides.base import number

    row_at = {tuple(corner): row for row, corner in enumerate(slide.placed_coords().tolist())}
    rows = []
    for line in lines:
        row = row_at.get((number(line[x]), number(line[y])))
        if row is None:
            raise SlidewiseError(f"{line.place}: no tile of {slide.id} has its corner at {line[x]!r}, {line[y]!r}.")
        rows.append(row)
    return np.unique(rows)
