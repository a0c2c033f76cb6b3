"""Find the tissue in a slide's overview, judged against the slide's own glass. docs/tissue.md gives the rule."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from slidewise.engine.core.progress import Notice
from slidewise.engine.tissue.artefacts import black_margins, grey_lines
from slidewise.engine.tissue.cells import CELL_UM, Cells, Pieces, cell_side, close, reduce, spread
from slidewise.engine.tissue.glass import WHITE_LEVEL, Colour, Glass, find_glass
from slidewise.engine.tissue.ink import Hues, find_ink

RULE_VERSION = 2  # stored with each slide: raise it whenever a slide's tiles may change

MAX_HOLE_MM2 = 0.03  # smaller holes, such as fat cells and lumina, are filled
MIN_PIECE_MM2 = 0.015  # smaller pieces are dust; a round fragment of 0.2 mm has 0.031

# Colours and grain are in grey levels of 255.
CLEAR_DARKNESS = 50  # beyond any vignetting
FAINT_DARKNESS = 3
FIRM_CONTRAST = 8  # fainter cells count a quarter towards a piece's area
STAIN_TINT = 6
TISSUE_GRAIN = 1.5  # above twice the grain of glass
RIM_CELLS = 2  # how deep a piece's outline is redrawn pixel by pixel
RIM_CONTRAST = 6  # there, a pixel this many times fainter than the cells nearby is JPEG ringing or blur
FAINT_TISSUE_DARKNESS = 25

PEN_COLOURED_SHARE = 0.5  # a piece with more of its area in a pen's colour is in doubt
MUCH_REMOVED_SHARE = 0.25  # of the tissue's area


@dataclass(frozen=True)
class Tissue:
    """What was found in an (H, W) overview."""

    mask: np.ndarray  # (H, W) bool
    removed: np.ndarray  # (H, W) bool: pen ink and coverslip edges
    uncertain: np.ndarray  # (H, W) bool: the part of `mask` that may be ink or an edge
    glass: Colour | None  # None if no glass was seen
    is_faint: bool  # whether most of the tissue is barely darker than the glass

    @property
    def doubts(self) -> tuple[Notice, ...]:
        """Reasons for a person to look at this slide."""
        area = np.count_nonzero(self.mask)
        doubts = []
        if np.count_nonzero(self.removed) > MUCH_REMOVED_SHARE * area:
            doubts.append(Notice("much-ink", "much ink or coverslip edge"))
        if area and self.glass is None:
            doubts.append(Notice("no-glass", "no glass seen"))
        if area and self.is_faint:
            doubts.append(Notice("faint-tissue", "very faint tissue"))
        return tuple(doubts)


def find_tissue(overview: np.ndarray, mpp: float) -> Tissue:
    """Find the tissue in a slide's overview. Whatever the overview leaves in doubt is kept.

    Args:
        overview: (H, W, 3) uint8 RGB, white where nothing was scanned.
        mpp: The overview's microns per pixel, best from 8 to 32.
    """
    cells, grain = _average(overview, mpp)
    glass = find_glass(cells, grain)
    margins = black_margins(cells, grain)
    ink, possible_ink = _find_ink(overview, mpp, cells, glass)
    margins |= ink & cells.grow(margins)  # a margin passes for black ink
    ink &= ~margins
    allowed = ~(ink | margins)

    darkness = glass.absorbed(cells.colour).max(0).clip(0).astype(np.uint8)
    stained = _stained(cells, grain, glass, darkness * allowed) if glass.colour else allowed
    solid = _fill(cells, stained) & allowed
    shading, contrast = _against_nearby_glass(darkness, allowed & ~solid)
    nearby = spread(contrast, RIM_CELLS, np.maximum)
    mask = _redraw_outline(overview, cells, glass, solid, shading, nearby)
    cover = reduce(mask * np.uint8(255), cells.side)

    hues = Hues.of(cells.colour, glass)
    edges, lines = grey_lines(cells, cover > 127, hues.grey & allowed, margins)

    # Dust is too small, though a crop smaller than a fragment may still be all tissue.
    pieces = Pieces(solid & ~edges, cells.um)
    weights = np.where(contrast >= FIRM_CONTRAST, cover, cover // 4) * stained
    areas = pieces.areas_mm2(weights) / 255
    large = areas >= min(MIN_PIECE_MM2, mask.size * mpp**2 / 1e6 / 4)
    solid = pieces.select(large)
    # Red is never in doubt: blood has no nuclei either, so a closer look could not tell it from ink.
    pen_coloured = pieces.areas_mm2(weights * hues.cool) / 255 > PEN_COLOURED_SHARE * areas
    uncertain = pieces.select(large & pen_coloured) | lines | possible_ink

    mask |= cells.to_pixels(nearby < FAINT_TISSUE_DARKNESS, mask.shape)  # the rim of fat is as pale as glass
    mask &= cells.to_pixels(solid, mask.shape)
    mask &= _scanned(overview, glass)
    faint = solid & (darkness < FAINT_TISSUE_DARKNESS)
    return Tissue(
        mask=mask,
        removed=cells.to_pixels(ink | edges, mask.shape),
        uncertain=cells.to_pixels(uncertain, mask.shape) & mask,
        glass=glass.colour,
        is_faint=bool(np.count_nonzero(faint) > np.count_nonzero(solid) / 2),
    )


def _average(overview: np.ndarray, mpp: float) -> tuple[Cells, np.ndarray]:
    """The cells, and the grain of each: the depth of its fine dark detail, which a plain edge does not have."""
    side = cell_side(mpp)
    image = Image.fromarray(overview)
    grey = np.asarray(image.convert("L"))
    return Cells.of(image, side, mpp), reduce(close(grey, side // 2) - grey, side)


def _find_ink(overview: np.ndarray, mpp: float, cells: Cells, glass: Glass) -> tuple[np.ndarray, np.ndarray]:
    """The cells that hold ink, and those that may. A coarse overview is searched pixel by pixel, to keep the scale."""
    if round(CELL_UM / mpp) == cells.side:
        ink = find_ink(cells, glass)
        return ink.certain, ink.possible
    ink = find_ink(Cells.of(Image.fromarray(overview), 1, mpp), glass)
    return reduce(ink.certain * np.uint8(255), cells.side) > 0, reduce(ink.possible * np.uint8(255), cells.side) > 0


def _stained(cells: Cells, grain: np.ndarray, glass: Glass, darkness: np.ndarray) -> np.ndarray:
    """Cells much darker than glass, or a little darker and either tinted or grainy: shading is grey and smooth."""
    faint = darkness >= np.maximum(spread(darkness, RIM_CELLS, np.maximum) // (2 * RIM_CONTRAST), FAINT_DARKNESS)
    tint = darkness - glass.absorbed(cells.colour).min(0).clip(0)
    tinted = tint >= round(STAIN_TINT + 2 * glass.grain)
    grainy = grain > int(TISSUE_GRAIN + 2 * glass.grain)
    return (darkness >= CLEAR_DARKNESS) | (faint & (tinted | grainy))


def _fill(cells: Cells, stained: np.ndarray) -> np.ndarray:
    """Close gaps of two cells and fill small holes, so that fat and lumina count as tissue."""
    closed = close(stained, 1)
    gaps = Pieces(~closed, cells.um)
    return closed | gaps.select((gaps.areas_mm2() < MAX_HOLE_MM2) & ~gaps.reach_border())


def _against_nearby_glass(darkness: np.ndarray, bare: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each cell's darkness into the shading of the `bare` glass beside it, if any, and the rest."""
    shading = spread(np.where(bare, darkness, np.uint8(255)), RIM_CELLS, np.minimum)
    shading[shading == 255] = 0
    return shading, np.maximum(darkness, shading) - shading


def _redraw_outline(
    overview: np.ndarray, cells: Cells, glass: Glass, solid: np.ndarray, shading: np.ndarray, nearby: np.ndarray
) -> np.ndarray:
    """The pixels of the `solid` cells, without those near the outline that are as pale as the glass beside them."""
    mask = cells.to_pixels(solid, overview.shape)
    if glass.colour is None:
        return mask
    least_darkness = shading + np.maximum(nearby // RIM_CONTRAST, round(FAINT_DARKNESS + 2 * glass.grain))
    kept = cells.to_pixels(spread(solid, RIM_CELLS, np.minimum), overview.shape)
    for channel, level in enumerate(glass.colour):
        kept |= overview[..., channel] <= cells.to_pixels(level - least_darkness, overview.shape)
    return mask & close(kept, 1)


def _scanned(overview: np.ndarray, glass: Glass) -> np.ndarray:
    """Pixels that are neither pure black nor, unless the glass is nearly so too, pure white."""
    red, green, blue = np.moveaxis(overview, 2, 0)
    scanned = (red | green | blue) > 0
    if glass.colour is None or min(glass.colour) < WHITE_LEVEL - FAINT_DARKNESS:
        scanned &= (red & green & blue) < 255
    return scanned
