"""The share of each tile that each class covers."""

import numpy as np
import pytest
import shapely

from slidewise.engine.annotations import cover
from slidewise.engine.annotations.cover import class_shares


def grid(count, side, step=None):
    corners = np.mgrid[:count, :count].reshape(2, -1).T * (step or side)
    return np.hstack([corners, corners + side])


@pytest.mark.parametrize("seed", range(6))
def test_shares_equal_those_of_shapes_cut_out_one_by_one(seed, monkeypatch):
    monkeypatch.setattr(cover, "MAX_VERTICES", 24)
    monkeypatch.setattr(cover, "FEW_REGIONS", 50 * (seed % 2))
    rng = np.random.default_rng(seed)
    shapes = [shapely.Point(rng.uniform(0, 500, 2)).buffer(rng.uniform(5, 200), 10) for _ in range(20)]
    shapes[0] = shapes[0].difference(shapes[0].buffer(-4))
    shapes[1] = shapes[1].union(shapely.box(100, 100, 200, 300))
    codes = rng.integers(3, size=len(shapes))
    tiles = grid(6, 100, 80)

    expected = np.zeros((len(tiles), 3))
    taken = shapely.Polygon()
    for number in np.argsort(shapely.area(shapes)):
        visible = shapes[number].difference(taken)
        expected[:, codes[number]] += shapely.area(shapely.intersection(visible, shapely.box(*tiles.T))) / 100**2
        taken = taken.union(shapes[number])
    assert class_shares(shapes, codes, 3, tiles) == pytest.approx(expected, abs=1e-10)


def test_a_region_drawn_twice_counts_once_for_each_class():
    half = shapely.box(0, 0, 50, 100)
    assert class_shares([half] * 3, np.array([0, 0, 1]), 2, grid(1, 100)).tolist() == [[0.5, 0.5]]


def test_the_work_grows_in_step_with_the_regions_inside_one_outline(monkeypatch):
    work = []

    def counting(function):
        def counted(shapes, *others):
            work[-1] += shapely.get_num_coordinates(shapes).sum()
            return function(shapes, *others)

        return counted

    monkeypatch.setattr(shapely, "intersection", counting(shapely.intersection))
    monkeypatch.setattr(cover, "_clipped_areas", counting(cover._clipped_areas))
    for count in (16, 48):
        work.append(0)
        inner = shapely.box(*(grid(count, 50, 100) + 75).T)
        tiles = grid(count + 1, 100)
        outline = shapely.box(0, 0, *tiles[-1, 2:])
        shares = class_shares([outline, *inner], np.array([0] + [1] * len(inner)), 2, tiles)
        assert shares.sum(axis=1) == pytest.approx(1)
        assert shares[:, 1].sum() == pytest.approx(count**2 / 4)
    assert 0 < work[1] <= 9.5 * work[0]
