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
    """The regions whose probability is over a half. Only those that may go on in the next row of cells are held."""
    waiting: list[shapely.Polygon] = []
    for _, row in groupby(cells, key=lambda cell: cell[1]):
        for x, y, probabilities in row:
            bottom = y + probabilities.shape[0]
            for polygon in _outlines(x, y, probabilities):
                if any(np.equal(polygon.bounds, (x, y, x + probabilities.shape[1], bottom))):
                    waiting.append(polygon)
                else:
                    yield polygon.simplify(TOLERANCE_PX)
        merged = shapely.get_parts(shapely.union_all(waiting)).tolist()
        waiting = []
        for polygon in merged:
            if polygon.bounds[3] == bottom and shapely.get_num_coordinates(polygon) <= MAX_POINTS:
                waiting.append(polygon)
            else:
                yield polygon.simplify(TOLERANCE_PX)
    yield from (polygon.simplify(TOLERANCE_PX) for polygon in waiting)


def _outlines(x: int, y: int, probabilities: np.ndarray) -> Iterator[shapely.Polygon]:
    """The outer pixels are repeated on the cell's very edge, where its neighbour's outlines then meet them."""
    height, width = probabilities.shape
    xs = x + np.r_[0, np.arange(width) + 0.5, width]
    ys = y + np.r_[0, np.arange(height) + 0.5, height]
    tracer = contourpy.contour_generator(xs, ys, np.pad(probabilities, 1, "edge"), fill_type="OuterOffset")
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        # Interpolation leaves points on an edge a rounding error away from it.
        shell, *holes = np.split(np.round(points, 3), offsets[1:-1])
        polygon = shapely.make_valid(shapely.Polygon(shell, holes), method="structure", keep_collapsed=False)
        yield from (part for part in shapely.get_parts(polygon) if not part.is_empty)
