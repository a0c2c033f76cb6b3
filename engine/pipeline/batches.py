"""Plan the reading: tiles in batches, and the chunks that each batch is the first, and the last, to need.

Tiles come row by row, as chunks are stored, so each chunk is decoded once and kept for about one row of tiles.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from slidewise.engine.slides.base import Level
from slidewise.engine.tissue.grid import Grid

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Some tiles that are encoded together, and where their pixels lie."""

    chunks: np.ndarray  # (n, rows, columns): those under each tile; where it needs fewer, the last is repeated
    offsets: np.ndarray  # (n, 2): the x, y of each tile's corner within its first chunk
    shape: tuple[int, int] | None  # the tiles' height and width; None for patches, each a whole chunk of any size
    fresh: list[int]  # chunks that no earlier batch needed
    spent: list[int]  # chunks that no later batch needs

    def __len__(self) -> int:
        return len(self.chunks)


def chunks_under(level: Level, grid: Grid, corners: np.ndarray) -> np.ndarray:
    """(n, rows, columns): the chunks under the tiles at these (n, 2) corners, as `Batch.chunks` has them."""
    chunk = np.array([level.chunk_width, level.chunk_height])
    first = corners // chunk
    last = (corners + np.array([grid.tile_width, grid.tile_height]) - 1) // chunk
    span = (last - first).max(0) + 1
    columns, rows = (np.minimum(first[:, [axis]] + np.arange(span[axis]), last[:, [axis]]) for axis in (0, 1))
    return rows[:, :, None] * level.columns + columns[:, None, :]


def slide_batches(level: Level, grid: Grid, size: int) -> Iterator[Batch]:
    """A slide's tiles, `size` at a time. A first pass finds the last batch that needs each chunk."""
    groups = [grid.corners[start : start + size] for start in range(0, len(grid), size)]
    last_use = np.zeros(level.chunks, np.int32)
    for number, corners in enumerate(groups):
        last_use[chunks_under(level, grid, corners)] = number
    decoded = np.zeros(level.chunks, bool)
    for number, corners in enumerate(groups):
        chunks = chunks_under(level, grid, corners)
        needed = np.unique(chunks)
        fresh = needed[~decoded[needed]]
        spent = needed[last_use[needed] == number]
        decoded[fresh] = True
        offsets = corners % (level.chunk_width, level.chunk_height)
        yield Batch(chunks, offsets, (grid.tile_height, grid.tile_width), fresh.tolist(), spent.tolist())


def patch_batches(count: int, size: int) -> Iterator[Batch]:
    """`count` patch files, `size` at a time. Each patch is a chunk of its own."""
    for start in range(0, count, size):
        patches = np.arange(start, min(start + size, count))
        yield Batch(patches[:, None, None], np.zeros((len(patches), 2), int), None, patches.tolist(), patches.tolist())


def ahead(started: Iterable[T], depth: int) -> Iterator[T]:
    """Keep `depth` more items of a generator that starts work under way than have been handed on."""
    waiting: deque[T] = deque()
    for item in started:
        waiting.append(item)
        if len(waiting) > depth:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def cut(batch: Batch, row: int, chunks: dict[int, np.ndarray]) -> np.ndarray:
    """(H, W, 3): one tile, put together from the chunks under it."""
    under = batch.chunks[row].tolist()
    first = chunks[under[0][0]]
    if batch.shape is None or (first.shape[:2] == batch.shape and under[0][0] == under[-1][-1]):
        return first
    tile = np.empty((*batch.shape, 3), np.uint8)
    left, top = batch.offsets[row].tolist()
    columns = overlaps(left, batch.shape[1], first.shape[1])
    for indices, (to_rows, from_rows) in zip(under, overlaps(top, batch.shape[0], first.shape[0]), strict=False):
        for index, (to_columns, from_columns) in zip(indices, columns, strict=False):
            tile[to_rows, to_columns] = chunks[index][from_rows, from_columns]
    return tile


@lru_cache(maxsize=1024)
def overlaps(offset: int, length: int, chunk: int) -> list[tuple[slice, slice]]:
    """Along one axis, for each chunk in turn: the part of the tile that it fills, and the part of it that does."""
    return [
        (slice(max(0, start), min(length, start + chunk)), slice(max(0, -start), min(chunk, length - start)))
        for start in range(-offset, length, chunk)
    ]
