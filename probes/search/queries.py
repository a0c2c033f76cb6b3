"""Turn what a caller asks into a checked query."""

from numbers import Integral
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.store.features import tile_level0
from slidewise.probes.search.catalogue import CatalogueEntry
from slidewise.probes.search.hits import Hit
from slidewise.probes.search.searcher import Searcher
from slidewise.probes.search.settings import MAX_K
from slidewise.probes.search.vectors import unit

MAX_COORDINATE = 2**40


def covering_tile(searcher: Searcher, slide: str, x: float, y: float) -> tuple[Hit, np.ndarray]:
    """The tile of `slide` that covers level-0 pixel x, y, and its (D,) features.

    Where tiles overlap, it is the one whose corner that pixel is, or else the one with the nearest centre.
    """
    entry = whole_slide(searcher, slide)
    if not (abs(x) < MAX_COORDINATE and abs(y) < MAX_COORDINATE):
        raise SlidewiseError(f"{x}, {y} is no place on a slide.")
    file = searcher.catalogue.open(entry)
    size = np.array(tile_level0(file.attrs))
    coords = file.placed_coords()

    offsets = np.floor([x, y]) - coords
    covers = ((offsets >= -1) & (offsets <= size)).all(1)  # corners and sizes are rounded to whole pixels
    is_corner = ~offsets.any(1)
    distances = np.square((offsets + 0.5) / size - 0.5).sum(1)  # from the centre, in tiles, which need not be square
    penalties = np.where(covers, 0, 1)
    row = int(np.where(is_corner, -1, distances + penalties).argmin())
    left, top = coords[row].tolist()
    if not covers[row]:
        raise SlidewiseError(
            f"No tile of {slide} covers {x:.0f}, {y:.0f} (level-0 pixels). The nearest is at {left}, {top}."
        )
    [vector] = searcher.catalogue.rows(entry)[[row]]
    searcher.catalogue.check_unchanged(entry)
    return Hit(slide, left, top, 1.0, searcher.patients[slide], row), vector


def whole_slide(searcher: Searcher, slide: str) -> CatalogueEntry:
    """The entry of `slide`, which is refused if it is a part of a patch folder."""
    entry = searcher.entry(slide)
    if entry.patches:
        raise SlidewiseError(f"{slide} holds patches, not a slide: search by a patch's image.")
    return entry


def any_entry(searcher: Searcher) -> CatalogueEntry:
    """One entry, which stands for all in its width and settings."""
    if not searcher.entries:
        raise SlidewiseError(f"{searcher.catalogue.folder} has no slide that is up to date.")
    return searcher.entries[0]


def unit_query(searcher: Searcher, vector: Any) -> np.ndarray:
    """`vector` as a (D,) float32 unit vector. One that has another width than the store, or is zero, is refused."""
    vector = np.asarray(vector, np.float64)
    width = any_entry(searcher).width
    if vector.shape != (width,):
        raise SlidewiseError(f"The features of {searcher.catalogue.encoder} have shape ({width},), not {vector.shape}.")
    if not vector.any():
        raise SlidewiseError("The query's features are all zero, so nothing is like it.")
    return unit(vector, "the query").astype(np.float32)


def check_k(k: int) -> None:
    """Refuse a number of hits that cannot be returned."""
    if not isinstance(k, Integral) or not 1 <= k <= MAX_K:
        raise SlidewiseError(f"k must be a whole number from 1 to {MAX_K:,}, not {k}.")
