"""Unit vectors and cosines of stored features, computed a block at a time so that memory stays flat."""

from collections.abc import Iterator, Sequence

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes.search.catalogue import Catalogue, CatalogueEntry

CACHED_VALUES = 1 << 17  # a block that stays in a core's cache from its reading to its product


def blocks(catalogue: Catalogue, entry: CatalogueEntry, values: int = CACHED_VALUES) -> Iterator[np.ndarray]:
    """A slide's features as (n, D) float32 blocks of about so many `values`. A compressed file is one block."""
    rows = catalogue.rows(entry)
    size = entry.tiles if entry.offset is None else max(1, values // entry.width)
    for start in range(0, entry.tiles, size):
        yield rows[start : start + size]


def sample_tiles(
    entries: Sequence[CatalogueEntry], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` different tiles at random, in the store's order: their positions in `entries`, and their rows."""
    starts = np.cumsum([0] + [entry.tiles for entry in entries])
    total = starts[-1]
    tiles = np.sort(rng.choice(total, min(count, total), replace=False))
    slides = np.searchsorted(starts, tiles, "right") - 1
    return slides, tiles - starts[slides]


def lengths(rows: np.ndarray, name: str) -> np.ndarray:
    """Each row's length, which is never zero, so that a row of zeros scores zero. An error calls the rows `name`."""
    with np.errstate(over="ignore", invalid="ignore"):
        norms = np.sqrt(np.vecdot(rows, rows))
    if not np.isfinite(norms).all():
        raise SlidewiseError(f"Some features of {name} are NaN or infinite.")
    return np.maximum(norms, 1e-30)


def unit(rows: np.ndarray, name: str = "the store") -> np.ndarray:
    """Each row, scaled to unit length."""
    return rows / lengths(rows, name)[..., None]


def cosines(rows: np.ndarray, query: np.ndarray, name: str = "the store") -> np.ndarray:
    """Each row's cosine to the unit vector `query`.

    They are computed row by row, unlike in a matrix product, so that a score does not depend on the other rows.
    """
    norms = lengths(rows, name)
    return np.clip(np.vecdot(rows, query) / norms, -1, 1)


def slide_cosines(catalogue: Catalogue, entry: CatalogueEntry, query: np.ndarray) -> np.ndarray:
    """(N,): the cosine of each of a slide's tiles to the unit vector `query`."""
    return np.concatenate([cosines(block, query, entry.id) for block in blocks(catalogue, entry)])


def slide_mean(catalogue: Catalogue, entry: CatalogueEntry) -> np.ndarray:
    """(D,): the direction of the mean of a slide's unit vectors."""
    total = np.zeros(entry.width)
    for block in blocks(catalogue, entry):
        total += unit(block, entry.id).sum(0)
    return unit(total).astype(np.float32)
