"""Outline the foreground of a map that comes cell by cell, so that a region across several cells counts once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import contourpy
import numpy as np
import shapely
from scipy.cluster.hierarchy import DisjointSet

from slidewise.probes.dense.windows import Cell

TOLERANCE_PX = 0.25
MAX_POINTS = 100_000  # a longer outline is cut at the next row of cells: joining and simplifying it take quadratic time


@dataclass
class _Long:
    """A region whose outline has been cut."""

    parts: list[shapely.Polygon]  # those that are finished
    seam: shapely.Geometry  # where it meets the next row of cells


def regions(cells: Iterable[Cell]) -> Iterator[shapely.MultiPolygon]:
    """The regions whose probability is over a half. Each is one polygon, or horizontal parts if its outline is long.

    Only those that may go on in the next row of cells are held.
    """
    waiting: list[shapely.Polygon] = []
    long: list[_Long] = []
    for _, row in groupby(cells, key=lambda cell: cell[1]):
        for x, y, probabilities in row:
            bottom = y + probabilities.shape[0]
            for polygon in _outlines(x, y, probabilities):
                if any(np.equal(polygon.bounds, (x, y, x + probabilities.shape[1], bottom))):
                    waiting.append(polygon)
                else:
                    yield _region([polygon])
        groups = _connected(shapely.get_parts(shapely.union_all(waiting)), long)
        waiting, long = [], []
        for parts, polygons in groups:
            if all(polygon.bounds[3] < bottom for polygon in polygons):
                yield _region(parts + polygons)
                continue
            for polygon in polygons:
                goes_on = polygon.bounds[3] == bottom and shapely.get_num_coordinates(polygon) <= MAX_POINTS
                (waiting if goes_on else parts).append(polygon)
            if parts:
                long.append(_Long(parts, _edges_at(bottom, polygons)))
    yield from (_region(parts + polygons) for parts, polygons in _connected(np.array(waiting, object), long))


def _region(parts: list[shapely.Polygon]) -> shapely.MultiPolygon:
    return shapely.MultiPolygon([part.simplify(TOLERANCE_PX) for part in parts])


def _edges_at(y: int, polygons: list[shapely.Polygon]) -> shapely.Geometry:
    left, _, right, _ = shapely.total_bounds(polygons)
    return shapely.union_all(shapely.intersection(polygons, shapely.LineString([(left, y), (right, y)])))


def _connected(polygons: np.ndarray, long: list[_Long]) -> list[tuple[list[shapely.Polygon], list[shapely.Polygon]]]:
    """For each region, its finished parts and its `polygons`. A polygon continues the long region at its seam."""
    same = DisjointSet(range(len(polygons) + len(long)))
    for number, region in enumerate(long, len(polygons)):
        for continued in np.flatnonzero(shapely.length(shapely.intersection(polygons, region.seam))):
            same.merge(number, int(continued))
    groups = []
    for members in map(sorted, same.subsets()):
        parts = [part for number in members if number >= len(polygons) for part in long[number - len(polygons)].parts]
        groups.append((parts, [polygons[number] for number in members if number < len(polygons)]))
    return groups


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
