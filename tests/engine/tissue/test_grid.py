"""The grid lies on whole pixels, keeps the tiles that hold enough tissue, and loses no fragment."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from slidewise.engine import Settings
from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Slide, StatedScale
from slidewise.engine.slides.images import ArrayLevel
from slidewise.engine.slides.regions import one_by_one, reduce_level
from slidewise.engine.tissue.grid import Grid, lay_grid
from slidewise.engine.tissue.overlay import draw_overlay
from slidewise.engine.tissue.overview import Overview
from slidewise.engine.tissue.scale import Scale
from slidewise.engine.tissue.tiling import Tiling


def grid_over(mask, cell, settings, mpp=0.5, factor=1.0):
    """On a level of which each pixel of `mask` covers `cell` a side."""
    height, width = np.multiply(mask.shape, cell).tolist()
    level = ArrayLevel(width, height, 256, 256, (factor, factor), np.empty(0))
    slide = Slide(Path(), "synthetic", [level], StatedScale(None, ""))
    return lay_grid(slide, Scale((mpp, mpp), "file"), 0, settings, mask, (cell * factor, cell * factor))


def corners(grid):
    return {tuple(corner) for corner in grid.corners.tolist()}


@pytest.mark.parametrize("seed", range(20))
def test_tiles_abut_or_overlap_as_asked_without_drift(seed):
    random = np.random.default_rng(seed)
    mpp, factor, overlap = random.uniform(0.1, 0.26), random.uniform(1, 2.01), int(random.choice([0, 32, 128]))
    grid = grid_over(np.ones((4, 500), bool), 400, Settings(overlap=overlap), mpp, factor)
    xs = np.unique(grid.corners[:, 0])
    (step,) = set(np.diff(xs))
    assert grid.tile_level0[0] * mpp == pytest.approx(128, rel=0.01)
    assert step == pytest.approx(grid.tile_width * (1 - overlap / 256), abs=0.5)
    assert xs[0] == 0 and 200_000 - step < xs[-1] + grid.tile_width <= 200_000
    assert np.abs(grid.coords - grid.corners * factor).max() <= 0.5
    assert grid.corners.tolist() == sorted(grid.corners.tolist(), key=lambda corner: corner[::-1])


@pytest.mark.parametrize("seed", range(30))
def test_shares_match_brute_force_and_every_piece_has_a_tile(seed):
    random = np.random.default_rng(seed)
    mask = ndimage.gaussian_filter(random.normal(size=(40, 50)), 2) > random.uniform(0, 0.25)
    cell, side = int(random.integers(2, 9)), int(random.integers(16, 60))
    settings = Settings(tile=side, overlap=int(random.choice([0, 5])), min_tissue=random.uniform(0.05, 1))
    kept = corners(grid_over(mask, cell, settings))

    pieces, count = ndimage.label(mask.repeat(cell, 0).repeat(cell, 1))
    ys, xs = (range(0, end - side + 1, side - settings.overlap) for end in pieces.shape)
    tiles = {(x, y): pieces[y : y + side, x : x + side] for y in ys for x in xs}
    enough = {corner for corner, tile in tiles.items() if (tile > 0).mean() >= settings.min_tissue}
    assert enough <= kept <= {corner for corner, tile in tiles.items() if tile.any()}

    def touched(by):
        return {piece for corner in by for piece in np.unique(tiles[corner]).tolist()} - {0}

    assert touched(kept) == touched(tiles)
    assert len(kept - enough) <= count - len(touched(enough))


def test_a_fragment_split_between_four_tiles_gets_the_one_with_most_of_it():
    mask = np.zeros((64, 64), bool)
    mask[30:36, 27:33] = True
    assert corners(grid_over(mask, 16, Settings())) == {(256, 512)}


def test_only_whole_tiles_are_laid():
    assert corners(grid_over(np.ones((31, 33), bool), 16, Settings())) == {(0, 0), (256, 0)}
    assert not len(grid_over(np.ones((15, 33), bool), 16, Settings()))


def test_min_tissue_0_keeps_glass_too():
    assert len(grid_over(np.zeros((32, 32), bool), 16, Settings(min_tissue=0))) == 4


@pytest.mark.parametrize(
    ("settings", "reason"), [(Settings(mpp=20), "a tile would span 10,240 px"), (Settings(overlap=255), "places")]
)
def test_an_absurd_grid_is_refused(settings, reason):
    with pytest.raises(SlideError, match=reason):
        grid_over(np.ones((10, 10), bool), 5000, settings)


@pytest.mark.parametrize(("chunk", "by"), [((240, 240), (31, 31)), ((1536, 7), (16, 8)), ((1009, 997), (3, 5))])
def test_an_overview_in_blocks_equals_one_made_whole(kidney, chunk, by):
    pixels, unreadable = reduce_level(ArrayLevel(1536, 1536, *chunk, (1, 1), kidney), *by, one_by_one)
    assert np.array_equal(pixels, Image.fromarray(kidney).reduce(by)) and not unreadable.any()


def test_the_overlay_shows_kept_removed_and_unreadable():
    nothing = np.zeros((100, 400), bool)
    overview = Overview(np.full((100, 400, 3), 255, np.uint8), nothing, (16, 16), 8)
    grid = Grid(0, (1, 1), 1024, 1024, np.array([[0, 0], [2048, 0]]))
    tiling = Tiling(grid, overview, nothing, nothing | (np.arange(400) > 300), (), None)
    picture = np.array(Image.open(io.BytesIO(draw_overlay(tiling, np.array([False, True])))), int)[90]
    outline, inside, dropped, removed = picture[[192, 90, 480, 1000]]
    assert picture.shape == (1200, 3)
    assert outline.argmax() == 1 and outline.max() < 200
    assert inside.min() > 250
    assert dropped == pytest.approx([234, 105, 105], abs=4)
    assert removed == pytest.approx([255, 185, 85], abs=4)
