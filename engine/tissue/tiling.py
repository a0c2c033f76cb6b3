"""From an overview to a slide's tiles: find the tissue, or take the user's mask, and lay the grid."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slidewise.engine.annotations.regions import SlideRegions
from slidewise.engine.core.settings import Settings
from slidewise.engine.slides.base import Slide
from slidewise.engine.tissue.closeup import settle
from slidewise.engine.tissue.glass import Colour
from slidewise.engine.tissue.grid import Grid, lay_grid, tile_shares
from slidewise.engine.tissue.masks import read_mask, within_regions
from slidewise.engine.tissue.overview import Overview
from slidewise.engine.tissue.rule import find_tissue
from slidewise.engine.tissue.scale import Scale, choose_level


@dataclass(frozen=True)
class Tiling:
    """A slide's tiles, and what they were chosen from."""

    grid: Grid
    overview: Overview
    mask: np.ndarray  # (H, W) bool on the overview: what the grid was laid over
    removed: np.ndarray  # (H, W) bool on the overview: ink and coverslip edges
    doubts: tuple[str, ...]
    why_empty: str | None
    glass: Colour | None = None  # None if none was seen, or the user gave the mask

    @property
    def removed_mm2(self) -> float:
        """The area of the ink and coverslip edges that were left out."""
        return round(int(self.removed.sum()) * (self.overview.mpp / 1000) ** 2, 3)


def tile_slide(
    slide: Slide,
    scale: Scale,
    overview: Overview,
    settings: Settings,
    mask_file: Path | None = None,
    level: int | None = None,
    regions: SlideRegions | None = None,
) -> Tiling:
    """Choose the tiles of a slide.

    Args:
        slide: The slide, which must be open, since doubtful places are read at a finer level.
        scale: Its microns per pixel.
        overview: Its overview, from `read_overview`.
        settings: The size and overlap of the tiles, and how much tissue each needs.
        mask_file: The user's mask, to take instead of searching for tissue.
        level: The answer of `choose_level`, if the caller already has it.
        regions: Annotated regions, outside which no tissue counts.
    """
    level = choose_level(slide, scale, settings.mpp) if level is None else level
    doubts = tuple(slide.doubts)
    if mask_file is None:
        tissue = settle(slide, scale, overview, find_tissue(overview.pixels, overview.mpp))
        # What cannot be read may be tissue: its tiles are laid, so that they are dropped and counted, not overlooked.
        mask = tissue.mask | overview.unreadable
        removed = tissue.removed
        doubts += tissue.doubts
        glass = tissue.glass
    else:
        mask, warnings = read_mask(mask_file, slide, overview)
        doubts += tuple(warnings)
        removed = np.zeros_like(mask)
        glass = None
    why_none = "no tissue was found"
    if regions is not None and mask.any():
        mask, warnings, why_none = within_regions(regions, mask, slide, overview)
        doubts += tuple(warnings)
    grid = lay_grid(slide, scale, level, settings, mask, overview.downsample)
    if settings.min_tissue and removed.any():
        # Pathologists ring the tumour, so a tile that shows mostly ink would give the slide's label away.
        ink = tile_shares(grid, removed, overview.downsample)
        grid = grid.subset(ink <= tile_shares(grid, mask, overview.downsample))
    if grid.tile_width > slide.levels[level].width or grid.tile_height > slide.levels[level].height:
        why_none = "it is smaller than one tile"
    why_empty = None if len(grid) else why_none
    return Tiling(grid, overview, mask, removed, doubts, why_empty, glass)
