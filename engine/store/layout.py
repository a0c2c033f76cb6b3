"""How a slide's grid of tiles is stored, under the names that TRIDENT and CLAM read, and how it is read back."""

from dataclasses import replace
from typing import Any

import numpy as np

from slidewise.engine.core.settings import Settings
from slidewise.engine.core.text import as_utf8
from slidewise.engine.slides.base import Slide
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.tissue.grid import Grid
from slidewise.engine.tissue.scale import Scale

MPP_AT_1X = 10.0


def coords_attributes(
    slide_id: str, slide: Slide, scale: Scale, grid: Grid, settings: Settings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes of the `coords` dataset, and those of the file."""
    width, height = grid.tile_level0
    target = MPP_AT_1X / settings.mpp
    of_coords = {
        "patch_size": settings.tile,
        "patch_size_level0": round(width),
        "patch_height_level0": round(height),  # differs where pixels are not square
        "level0_magnification": target * round(width) / settings.tile,
        "target_magnification": target,
        "overlap": settings.overlap,
        "name": as_utf8(slide_id),
        "level0_width": slide.levels[0].width,
        "level0_height": slide.levels[0].height,
    }
    return of_coords, {"level": grid.level, "mpp": width * scale.mpp[0] / settings.tile}


def stored_grid(file: SlideFeatures, like: Grid, slide: Slide) -> Grid:
    """The tiles of a feature file, as a grid on the level of `like` and with its size of tile."""
    level = slide.levels[like.level]
    corners = np.rint(np.asarray(file.coords) / like.downsample).astype(np.int64)
    last = (level.width - like.tile_width, level.height - like.tile_height)
    return replace(like, corners=corners.clip(0, last))


def has_same_tiles(file: SlideFeatures, grid: Grid) -> bool:
    """Whether a feature file holds the tiles of `grid`, apart from those that could not be read."""
    width, height = grid.tile_level0
    if tile_level0(file.attrs) != (round(width), round(height)):
        return False
    if len(file) + file.provenance["dropped"] != len(grid):
        return False
    as_one_number = [1, 1 << 32]
    return bool(np.isin(np.asarray(file.coords) @ as_one_number, grid.coords @ as_one_number).all())
