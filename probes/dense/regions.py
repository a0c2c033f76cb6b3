"""Outline the foreground of a map that comes cell by cell, so that a region across several cells is one polygon."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import contourpy
import numpy as np
import shapely

from slidewise.probes.dense.windows import Cell

TOLERANCE_PX = 0.25
MAX_POINTS = 100_000  # a longer outline is cut at the next row of cells: joining and simplifying it take quadratic time


def regions(cells: Iterable[Cell]) -> Iterator[shapely.Polygon]:
    """Where the probability is over a half. Only regions that may go on in the next row of cells are held."""
    waiting: list[shapely.Polygon] = []
    for _, row in groupby(cells, key=lambda cell: cell[1]):
        for x, y, chances in row:
            bottom = y + chances.shape[0]
            for polygon in _outlines(x, y, chances):
                if any(np.equal(polygon.bounds, (x, y, x + chances.shape[1], bottom))):
                    waiting.append(polygon)
                else:
                    yield polygon.simplify(TOLERANCE_PX)
        merged, waiting = shapely.get_parts(shapely.union_all(waiting)).tolist(), []
        for polygon in merged:
            if polygon.bounds[3] == bottom and shapely.get_num_coordinates(polygon) <= MAX_POINTS:
                waiting.append(polygon)
            else:
                yield polygon.simplify(TOLERANCE_PX)
    yield from (polygon.simplify(TOLERANCE_PX) for polygon in waiting)


def _outlines(x: int, y: int, chances: np.ndarray) -> Iterator[shapely.Polygon]:
    """The outer pixels are repeated on the cell's very edge, where its neighbour's outlines then meet them."""
    ys, xs = (start + np.r_[0, np.arange(side) + 0.5, side] for start, side in zip((y, x), chances.shape, strict=True))
    tracer = contourpy.contour_generator(xs, ys, np.pad(chances, 1, "edge"), fill_type="OuterOffset")
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        # Interpolation leaves points on an edge a rounding error away from it.
        shell, *holes = np.split(np.round(points, 3), offsets[1:-1])
        polygon = shapely.make_valid(shapely.Polygon(shell, holes), method="structure", keep_collapsed=False)
        yield from (part for part in shapely.get_parts(polygon) if not part.is_empty)
