"""Measure how much of each tile each class covers, in time that grows in step with the number of regions."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import shapely
from shapely import Geometry

from slidewise.engine.annotations.outlines import polygons_in

MAX_VERTICES = 256  # longer outlines are cut into pieces, since every tile on an outline's edge pays for all of it
MIN_PIECE_PX = 16
FEW_REGIONS = 50
PAIRS_AT_ONCE = 2000


def class_shares(shapes: Sequence[Geometry], codes: np.ndarray, classes: int, tiles: np.ndarray) -> np.ndarray:
    """(tiles, classes): the share of each tile that each class covers.

    Where regions overlap the smaller wins, as a glomerulus does within an outline of the cortex. A region's share is
    that of its whole shape, less that of the parts that it loses. Cutting those parts out would be far slower.

    Args:
        shapes: The regions.
        codes: (regions,) each region's class, from 0.
        classes: The number of classes.
        tiles: (tiles, 4) left, top, right and bottom.
    """
    pieces, owners = _pieces(shapes)
    lost, losers = _lost_parts(pieces, owners, shapely.area(np.array(shapes, object)), codes)
    parts = np.concatenate([pieces, lost])
    part_codes = codes[np.concatenate([owners, owners[losers]])]
    signs = np.repeat([1.0, -1.0], [len(pieces), len(lost)])
    rings, part = shapely.get_rings(parts, return_index=True)
    is_hole = np.diff(part, prepend=-1) == 0
    ring_signs = np.where(is_hole, -signs[part], signs[part])

    ring, tile, areas = _areas_in_tiles(rings, tiles)
    shares = np.zeros((len(tiles), classes))
    np.add.at(shares, (tile, part_codes[part[ring]]), areas * ring_signs[ring])
    return shares / (tiles[:, 2:] - tiles[:, :2]).prod(axis=1, keepdims=True)


def _pieces(shapes: Sequence[Geometry]) -> tuple[np.ndarray, np.ndarray]:
    """The shapes as short polygons, and for each of those the number of its shape.

    Tiles meet holes one by one, so many holes make a shape long only where many other regions may cross it.
    """
    pieces = []
    owners = []
    waiting = list(enumerate(shapes))
    while waiting:
        owner, shape = waiting.pop()
        if not isinstance(shape, shapely.Polygon):
            waiting += [(owner, part) for part in polygons_in(shape)]
            continue
        length = shapely.get_num_coordinates(shape.exterior if len(shapes) <= FEW_REGIONS else shape)
        halves = _halves(shape) if length > MAX_VERTICES else []
        waiting += [(owner, half) for half in halves]
        if not halves:
            pieces.append(shape)
            owners.append(owner)
    return np.array(pieces, object), np.array(owners, int)


def _halves(shape: Geometry) -> list[Geometry]:
    left, top, right, bottom = shape.bounds
    if max(right - left, bottom - top) < MIN_PIECE_PX:
        return []
    if right - left > bottom - top:
        middle = (left + right) / 2
        boxes = shapely.box([left - 1, middle], top - 1, [middle, right + 1], bottom + 1)
    else:
        middle = (top + bottom) / 2
        boxes = shapely.box(left - 1, [top - 1, middle], right + 1, [middle, bottom + 1])
    return list(shapely.intersection(shape, boxes))


def _lost_parts(
    pieces: np.ndarray, owners: np.ndarray, areas: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The parts of pieces that a smaller region covers, and for each of those the number of its piece."""
    loser, winner = shapely.STRtree(pieces).query(pieces)
    own = owners[loser]
    other = owners[winner]
    # Equal regions of one class count once. Those of two classes both count, and so tie.
    is_twin = (areas[other] == areas[own]) & (codes[other] == codes[own]) & (other < own)
    corners = shapely.bounds(pieces)
    overlap = np.minimum(corners[loser, 2:], corners[winner, 2:]) - np.maximum(corners[loser, :2], corners[winner, :2])
    keep = ((areas[other] < areas[own]) | is_twin) & (overlap > 0).all(axis=1)
    loser = loser[keep]
    winner = winner[keep]
    shapely.prepare(pieces[loser])
    keep = shapely.intersects(pieces[loser], pieces[winner])
    loser = loser[keep]
    winner = winner[keep]

    numbers, starts = np.unique(loser, return_index=True)
    unions = [
        pieces[winner[start]] if stop == start + 1 else shapely.disjoint_subset_union_all(pieces[winner[start:stop]])
        for start, stop in pairwise([*starts, len(loser)])
    ]
    parts, index = shapely.get_parts(np.array(unions, object), return_index=True)
    losers = numbers[index]
    crossing = ~shapely.contains_properly(pieces[losers], parts)
    parts[crossing] = shapely.intersection(parts[crossing], pieces[losers[crossing]])
    has_area = shapely.area(parts) > 0
    lost, index = _pieces(list(parts[has_area]))
    return lost, losers[has_area][index]


def _areas_in_tiles(rings: np.ndarray, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair of a ring and a tile that meet: the ring's number, the tile's, and the area of the tile inside it."""
    boxes = shapely.box(*tiles.T)
    filled = shapely.polygons(rings)
    ring, tile = shapely.STRtree(boxes).query(filled, "intersects")
    areas = shapely.area(boxes)[tile]
    may_fill = np.flatnonzero(shapely.area(filled)[ring] >= areas)
    shapely.prepare(filled[ring[may_fill]])
    on_edge = np.ones(len(ring), bool)
    on_edge[may_fill] = ~shapely.covers(filled[ring[may_fill]], boxes[tile[may_fill]])
    pairs = np.flatnonzero(on_edge)
    for start in range(0, len(pairs), PAIRS_AT_ONCE):
        batch = pairs[start : start + PAIRS_AT_ONCE]
        areas[batch] = _clipped_areas(rings[ring[batch]], tiles[tile[batch]])
    return ring, tile, areas


def _clipped_areas(rings: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """(N,): the area that each of N rings shares with its tile. This is exact, and far quicker than intersecting them.

    It is the trapezoid formula for a polygon's area, with each trapezoid limited to the tile.
    """
    points, pair = shapely.get_coordinates(rings, return_index=True)
    x, y = (points - tiles[pair, :2]).T
    width, height = (tiles[:, 2:] - tiles[:, :2])[pair].T
    inner_x = np.clip(x, 0, width)
    edge = np.flatnonzero((pair[1:] == pair[:-1]) & (inner_x[1:] != inner_x[:-1]))
    height = height[edge]
    slope = (y[edge + 1] - y[edge]) / (x[edge + 1] - x[edge])
    ends = [y[edge] + slope * (inner_x[at] - x[edge]) for at in (edge, edge + 1)]
    low = np.minimum(*ends)
    high = np.maximum(*ends)

    # The mean of clip(y, 0, height) as y runs from `low` to `high`.
    inner_low = np.clip(low, 0, height)
    inner_high = np.clip(high, 0, height)
    within = (inner_high - inner_low) * (inner_high + inner_low) / 2
    beyond = (np.maximum(high, height) - np.maximum(low, height)) * height
    mean = np.divide(within + beyond, high - low, out=inner_low, where=high > low)
    return np.abs(np.bincount(pair[edge], mean * (inner_x[edge + 1] - inner_x[edge]), len(rings)))
