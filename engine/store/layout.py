"""The attributes that place a slide's tiles, under the names that TRIDENT and CLAM read."""

from typing import Any

from slidewise.engine.core.settings import Settings
from slidewise.engine.core.text import as_utf8
from slidewise.engine.slides.base import Slide
from slidewise.engine.tissue.grid import Grid
from slidewise.engine.tissue.scale import Scale

MPP_AT_1X = 10.0


def coords_attributes(
    slide_id: str, slide: Slide, scale: Scale, grid: Grid, settings: Settings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `coords`, and those of the file."""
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
