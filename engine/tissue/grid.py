"""Lay tiles of a fixed size in microns over the tissue, on the whole pixels of the level that will be read."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import Settings
from slidewise.engine.slides.base import XY, Slide
from slidewise.engine.tissue.scale import Scale, level_mpp

MAX_TILE_PX = 8192
MAX_POSITIONS = 20_000_000


@dataclass(frozen=True)
class Grid:
    """Only whole tiles: the strip at the right and bottom edges that is narrower than one is left out."""

    level: int
    downsample: XY
    tile_width: int  # in pixels of `level`, as are `corners`
    tile_height: int
    corners: np.ndarray  # (N, 2) x, y, row by row

    def __len__(self) -> int:
        return len(self.corners)

    @property
    def coords(self) -> np.ndarray:
        """(N, 2) int64: the corners in level-0 pixels."""
        return np.rint(self.corners * self.downsample).astype(np.int64)

    @property
    def tile_level0(self) -> XY:
        """A tile's width and height in level-0 pixels."""
        return self.tile_width * self.downsample[0], self.tile_height * self.downsample[1]

    def subset(self, rows: np.ndarray) -> "Grid":
        """The grid of these tiles alone."""
        return replace(self, corners=self.corners[rows])


def lay_grid(
    slide: Slide, scale: Scale, number: int, settings: Settings, mask: np.ndarray, mask_downsample: XY
) -> Grid:
    """Keep the tiles that hold enough of `mask`, and one for each piece of it that would otherwise get none."""
    level = slide.levels[number]
    sides = [max(1, round(settings.tile * settings.mpp / mpp)) for mpp in level_mpp(slide, scale, number)]
    if max(sides) > MAX_TILE_PX:
        raise SlideError(f"a tile would span {max(sides):,} px of its nearest level, and the limit is {MAX_TILE_PX:,}")
    xs = np.arange(0, level.width - sides[0] + 1, grid_step(sides[0], settings))
    ys = np.arange(0, level.height - sides[1] + 1, grid_step(sides[1], settings))
    if len(xs) * len(ys) > MAX_POSITIONS:
        raise SlideError(f"its grid would have {len(xs) * len(ys):,} places, and the limit is {MAX_POSITIONS:,}")

    to_x, to_y = np.divide(level.downsample, mask_downsample)
    shares = _shares(mask, xs * to_x, ys * to_y, sides[0] * to_x, sides[1] * to_y)
    keep = shares >= settings.min_tissue - 1e-4
    if keep.size:
        rows = nearest_tile(mask.shape[0], ys * to_y, sides[1] * to_y)
        columns = nearest_tile(mask.shape[1], xs * to_x, sides[0] * to_x)
        keep_small_pieces(keep, shares, mask, rows, columns)
    row, column = keep.nonzero()
    return Grid(number, level.downsample, sides[0], sides[1], np.stack([xs[column], ys[row]], axis=1))


def tile_shares(grid: Grid, mask: np.ndarray, mask_downsample: XY) -> np.ndarray:
    """(N,) float32: the share of each tile that `mask` covers. A pixel of it spans `mask_downsample` of level 0."""
    to_x, to_y = np.divide(grid.downsample, mask_downsample)
    xs, columns = np.unique(grid.corners[:, 0], return_inverse=True)
    ys, rows = np.unique(grid.corners[:, 1], return_inverse=True)
    return _shares(mask, xs * to_x, ys * to_y, grid.tile_width * to_x, grid.tile_height * to_y)[rows, columns]


def _shares(mask: np.ndarray, xs: np.ndarray, ys: np.ndarray, width: float, height: float) -> np.ndarray:
    """(len(ys), len(xs)): the mean of `mask` over the box at each corner, all in the mask's pixels."""
    return coverage(coverage(mask, ys, height).T, xs, width).T


def grid_step(side: int, settings: Settings) -> int:
    """From one tile to the next, in the pixels of `side`."""
    return max(1, round(side * (1 - settings.overlap / settings.tile)))


def coverage(values: np.ndarray, starts: np.ndarray, length: float) -> np.ndarray:
    """(R, C) -> (len(starts), C): the mean over each run of `length` rows, counting a part of a row as that part."""
    means = np.zeros((len(starts), values.shape[1]), np.float32)
    for mean, start in zip(means, starts, strict=True):
        rows = np.arange(int(start), min(int(np.ceil(start + length)), len(values)))
        weights = np.minimum(rows + 1, start + length) - np.maximum(rows, start)
        mean[:] = np.einsum("r,rc->c", weights / length, values[rows])
    return means


def nearest_tile(pixels: int, starts: np.ndarray, length: float) -> np.ndarray:
    """For each mask pixel along an axis, the tile whose centre is nearest."""
    return np.searchsorted((starts[1:] + starts[:-1] + length) / 2, np.arange(pixels) + 0.5)


def keep_small_pieces(
    keep: np.ndarray, shares: np.ndarray, mask: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> None:
    """A fragment can be smaller than the required share of a large tile, or be split between four."""
    pieces, _ = scipy.ndimage.label(mask)
    for piece, (down, across) in enumerate(scipy.ndimage.find_objects(pieces), start=1):
        tiles = np.ix_(rows[down], columns[across])
        inside = pieces[down, across] == piece
        if not (keep[tiles] & inside).any():
            best = np.where(inside, shares[tiles], 0)
            y, x = np.unravel_index(best.argmax(), best.shape)
            keep[rows[down][y], columns[across][x]] |= best[y, x] > 0
