"""Read rows of feature files. They are read, not mapped, so that no file stays open and no page stays resident."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.probes.search.catalogue import Catalogue, Entry, stamp_of

CACHED_VALUES = 1 << 17  # a block that stays in a core's cache from its reading to its product


def read_runs(catalogue: Catalogue, entry: Entry, starts: Sequence[int], length: int) -> np.ndarray:
    """(len(starts) * length, D) float32: `length` rows from each start."""
    if entry.offset is None:
        return catalogue.open(entry).features[np.add.outer(starts, range(length)).ravel()].astype(np.float32)
    runs, path = np.empty((len(starts), length, entry.width), entry.dtype), catalogue.path(entry)
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            read = sum(
                os.preadv(file, [run.data], entry.offset + start * runs.strides[1])
                for run, start in zip(runs, starts, strict=True)
            )
            if read != runs.nbytes or stamp_of(file) != entry.stamp:
                raise SlidewiseError(f"{path} changed while it was being read.")
        finally:
            os.close(file)
    except OSError as error:
        raise SlidewiseError(f"Cannot read {path}: {cause(error)}.") from error
    return runs.reshape(-1, entry.width).astype(np.float32, copy=False)


def blocks(catalogue: Catalogue, entry: Entry, values: int = CACHED_VALUES) -> Iterator[np.ndarray]:
    size = entry.tiles if entry.offset is None else max(1, values // entry.width)
    for start in range(0, entry.tiles, size):
        yield read_runs(catalogue, entry, [start], min(size, entry.tiles - start))


def gather(catalogue: Catalogue, entries: Sequence[Entry], slides: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(n, D): row `rows[i]` of `entries[slides[i]]`. Each file is opened once if `slides` is sorted."""
    found, numbers = np.empty((len(rows), entries[0].width), np.float32), rows.tolist()
    edges = np.flatnonzero(np.diff(slides, prepend=-1, append=-1)).tolist()
    for start, stop in pairwise(edges):
        found[start:stop] = read_runs(catalogue, entries[slides[start]], numbers[start:stop], 1)
    return found


def draw_places(entries: Sequence[Entry], count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The slides and rows of up to `count` different tiles, in the store's order."""
    starts = np.cumsum([0, *(entry.tiles for entry in entries)])
    tiles = np.sort(rng.choice(starts[-1], min(count, starts[-1]), replace=False))
    slides = np.searchsorted(starts, tiles, "right") - 1
    return slides, tiles - starts[slides]


def lengths(rows: np.ndarray, name: str) -> np.ndarray:
    """Never zero, so that a row of zeros scores zero."""
    with np.errstate(over="ignore", invalid="ignore"):
        found = np.sqrt(np.vecdot(rows, rows))
    if not np.isfinite(found).all():
        raise SlidewiseError(f"Some features of {name} are NaN or infinite.")
    return np.maximum(found, 1e-30)


def unit(rows: np.ndarray, name: str = "the store") -> np.ndarray:
    return rows / lengths(rows, name)[..., None]


def cosines(rows: np.ndarray, query: np.ndarray, name: str = "the store") -> np.ndarray:
    """Row by row, unlike a matrix product, so that a score does not depend on the rows that came with it."""
    scale = lengths(rows, name)
    return np.clip(np.vecdot(rows, query) / scale, -1, 1)


def slide_cosines(catalogue: Catalogue, entry: Entry, query: np.ndarray) -> np.ndarray:
    return np.concatenate([cosines(block, query, entry.id) for block in blocks(catalogue, entry)])


def slide_mean(catalogue: Catalogue, entry: Entry) -> np.ndarray:
    """(D,): the direction of the mean of its unit rows."""
    total = sum((unit(block, entry.id).sum(0) for block in blocks(catalogue, entry)), np.zeros(entry.width))
    return unit(total).astype(np.float32)
