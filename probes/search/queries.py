"""Turn what a caller asks into a checked query."""

from numbers import Integral
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.store.features import tile_level0
from slidewise.probes.search.catalogue import Entry
from slidewise.probes.search.rows import read_runs, unit
from slidewise.probes.search.settings import MAX_K
from slidewise.probes.search.view import Hit, View


def covering_tile(view: View, slide: str, x: float, y: float) -> tuple[Hit, np.ndarray]:
    """Where tiles overlap, the one whose corner it is, or else the one with the nearest centre."""
    entry = whole_slide(view, slide)
    file = view.catalogue.open(entry)
    size, coords = np.array(tile_level0(file.attrs)), np.asarray(file.coords)
    if not (abs(x) < 2**40 and abs(y) < 2**40):
        raise SlidewiseError(f"{x}, {y} is no place on a slide.")
    within = np.floor([x, y]) - coords
    covers = ((within >= -1) & (within <= size)).all(1)  # corners and sizes are rounded to whole pixels
    distances = np.square((within + 0.5) / size - 0.5).sum(1)  # in tiles, which need not be square
    row = int(np.where(within.any(1), distances + ~covers, -1).argmin())
    left, top = coords[row].tolist()
    if not covers[row]:
        raise SlidewiseError(
            f"No tile of {slide} covers {x:.0f}, {y:.0f} (level-0 pixels). The nearest is at {left}, {top}."
        )
    vector = read_runs(view.catalogue, entry, [row], 1)[0]
    view.confirm(entry)
    return Hit(slide, left, top, 1.0, entry.patient, row), vector


def whole_slide(view: View, slide: str) -> Entry:
    if (entry := view.entry(slide)).patches:
        raise SlidewiseError(f"{slide} holds patches, not a slide: search by a patch's image.")
    return entry


def any_entry(view: View) -> Entry:
    if not view.entries:
        raise SlidewiseError(f"{view.catalogue.folder} has no slide that is up to date.")
    return view.entries[0]


def unit_query(view: View, vector: Any) -> np.ndarray:
    vector, width = np.asarray(vector, np.float64), any_entry(view).width
    if vector.shape != (width,):
        raise SlidewiseError(f"The features of {view.catalogue.encoder} have shape ({width},), not {vector.shape}.")
    if not vector.any():
        raise SlidewiseError("The query's features are all zero, so nothing is like it.")
    return unit(vector, "the query").astype(np.float32)


def check_k(k: int) -> None:
    if not isinstance(k, Integral) or not 1 <= k <= MAX_K:
        raise SlidewiseError(f"k must be a whole number from 1 to {MAX_K:,}, not {k}.")
