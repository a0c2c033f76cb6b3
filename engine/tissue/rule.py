"""Find the tissue in a slide's overview, judged against the slide's own glass. docs/tissue.md gives the rule."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from slidewise.engine.tissue import artefacts
from slidewise.engine.tissue.artefacts import Cells, pieces_where, reaches_border, spread

RULE_VERSION = 1  # part of a store's identity: raise it whenever a mask may change

CELL_UM = 32
BAND_CELLS = 128  # rows counted at a time, as bincount copies its input to 64 bits
MAX_HOLE_MM2 = 0.03  # smaller holes, such as fat cells and lumina, are filled
MIN_PIECE_MM2 = 0.015  # smaller pieces are dust; a round fragment of 0.2 mm has 0.031

# Colours and grain are in grey levels of 255.
WHITE_LEVEL = 251  # absent regions, even after lossy compression, or glass that the scanner clipped
GLASS_LIMITS = (170, 24)  # its darkest channel at least; its tint plus twice its grain at most
STRICT_GLASS_LIMITS = (200, 14)  # where white may be the glass, and this pale tissue
GLASS_SHADING = 12  # its colour is taken from cells this close to the brightest
CLEAR_DARKNESS = 50  # beyond any vignetting
FAINT_DARKNESS = 3
FIRM_CONTRAST = 8  # fainter cells count a quarter towards a piece's area
STAIN_TINT = 6
TISSUE_GRAIN = 1.5  # above twice the grain of glass
RIM_CELLS = 2  # how deep a piece's outline is redrawn pixel by pixel
RIM_CONTRAST = 6  # there, a pixel this many times fainter than the cells nearby is JPEG ringing or blur

MIN_GLASS_SHARE = 0.005
CURVED_CORNER_SHARE = 0.1  # an outline with fewer corners a step is that of absent tiles
MUCH_REMOVED_SHARE = 0.25  # of the tissue's area
FAINT_TISSUE_DARKNESS = 25

Colour = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)


@dataclass(frozen=True)
class Tissue:
    """What was found in an (H, W) overview."""

    mask: np.ndarray  # (H, W) bool
    removed: np.ndarray  # (H, W) bool: pen ink and coverslip edges
    glass: Colour | None  # None if no glass was seen
    doubts: tuple[str, ...]  # reasons for a person to look at this slide


def find_tissue(overview: np.ndarray, mpp: float) -> Tissue:
    """The tissue in an (H, W, 3) uint8 overview at `mpp` microns a pixel, in which absent regions are white."""
    side = max(2, round(CELL_UM / mpp))
    cells = _average(overview, side, mpp)
    glass, glass_grain = _find_glass(cells)
    shade = np.array(glass or WHITE, np.int16)[:, None, None] - cells.colour
    darkness = shade.max(0).clip(0).astype(np.uint8)

    margins = artefacts.black_margins(cells)
    coloured = artefacts.pen_coloured(shade, cells.colour)
    ink = artefacts.pen_ink(cells, coloured & (darkness >= artefacts.INK_DARKNESS) & ~margins, glass_grain) & ~margins
    allowed = ~(ink | margins)
    stained = _stained(cells, shade, darkness * allowed, glass_grain) if glass else allowed
    del shade
    solid = _fill(cells, stained) & allowed

    shading, contrast = _against_nearby_glass(darkness, allowed & ~solid)
    nearby = spread(contrast, RIM_CELLS, np.maximum)
    mask = _enlarge(solid, side, overview)
    if glass:
        least = shading + np.maximum(nearby // RIM_CONTRAST, round(FAINT_DARKNESS + 2 * glass_grain))
        inside = _enlarge(spread(solid, RIM_CELLS, np.minimum), side, overview)
        mask &= _close(inside | _darker(overview, glass, least, side), 1)
    cover = _reduce(mask * np.uint8(255), side)

    lines = artefacts.thin_lines(cells, cover > 127, coloured & (darkness >= artefacts.LINE_DARKNESS))
    weight = np.where(contrast >= FIRM_CONTRAST, cover, cover // 4) * stained
    # A crop smaller than a fragment may still be all tissue.
    least_mm2 = min(MIN_PIECE_MM2, mask.size * mpp**2 / 1e6 / 4)
    solid = pieces_where(solid & ~lines, lambda labels, count: _areas_mm2(cells, labels, count, weight) >= least_mm2)
    mask |= _enlarge(nearby < FAINT_TISSUE_DARKNESS, side, overview)  # the rim of fat is as pale as glass
    mask &= _enlarge(solid, side, overview) & _scanned(overview, glass)
    removed = ink | lines
    return Tissue(mask, _enlarge(removed, side, overview), glass, _doubts(solid, removed, darkness, glass))


def _reduce(image: np.ndarray, side: int) -> np.ndarray:
    """Pixels to cells: the mean of each square."""
    return np.asarray(Image.fromarray(image).reduce(side))


def _enlarge(mask: np.ndarray, side: int, overview: np.ndarray) -> np.ndarray:
    """Cells to pixels."""
    height, width = overview.shape[:2]
    return mask.repeat(side, 1)[:, :width].repeat(side, 0)[:height]


def _close(image: np.ndarray, radius: int) -> np.ndarray:
    """Fill whatever is dark, or False, and at most twice `radius` wide."""
    return spread(spread(image, radius, np.maximum), radius, np.minimum)


def _average(overview: np.ndarray, side: int, mpp: float) -> Cells:
    """Each cell's colour, and its grain: how much a closing about one cell wide brightens it."""
    image = Image.fromarray(overview)
    grey = np.asarray(image.convert("L"))
    colour = np.array([np.asarray(band) for band in image.reduce(side).split()], np.int16)
    del image
    return Cells(colour, _reduce(_close(grey, side // 2) - grey, side), side * mpp)


def _find_glass(cells: Cells) -> tuple[Colour | None, float]:
    """The colour and grain of the brightest plain, near-grey region; pure white counts only if there is no other."""
    low = cells.colour.min(0)
    white = low >= WHITE_LEVEL
    much_white = np.count_nonzero(cells.shrink(white)) > MIN_GLASS_SHARE * white.size
    level, impurity = STRICT_GLASS_LIMITS if much_white and _is_curved(white) else GLASS_LIMITS
    plain = cells.colour.max(0) - low + 2 * cells.grain.astype(np.int16) <= impurity
    glass = cells.shrink(plain & ~white & (low >= level))
    if np.count_nonzero(glass) <= MIN_GLASS_SHARE * np.count_nonzero(~white):
        return (WHITE if much_white or white.all() else None), 0.0
    glass &= low >= _quantile(low[glass], 0.98) - GLASS_SHADING
    red, green, blue = (_quantile(channel[glass], 0.5) for channel in cells.colour)
    return (red, green, blue), float(cells.grain[glass].mean())


def _is_curved(mask: np.ndarray) -> bool:
    """Whether the outline of `mask` is not made of long runs along the rows and columns."""
    across, down = mask[:, 1:] ^ mask[:, :-1], mask[1:] ^ mask[:-1]
    corners = np.count_nonzero(across[1:] ^ across[:-1])
    return bool(corners > CURVED_CORNER_SHARE * (np.count_nonzero(across) + np.count_nonzero(down)))


def _quantile(levels: np.ndarray, share: float) -> int:
    """A quantile of grey levels, from at most about 100,000 of them."""
    counts = np.bincount(levels[:: 1 + len(levels) // 100_000]).cumsum()
    return int(np.searchsorted(counts, share * counts[-1]))


def _stained(cells: Cells, shade: np.ndarray, darkness: np.ndarray, glass_grain: float) -> np.ndarray:
    """Cells much darker than glass, or a little darker and either tinted or grainy: shading is grey and smooth."""
    faint = darkness >= np.maximum(spread(darkness, RIM_CELLS, np.maximum) // (2 * RIM_CONTRAST), FAINT_DARKNESS)
    tinted = darkness - np.maximum(shade.min(0), 0) >= round(STAIN_TINT + 2 * glass_grain)
    grainy = cells.grain > int(TISSUE_GRAIN + 2 * glass_grain)
    return (darkness >= CLEAR_DARKNESS) | (faint & (tinted | grainy))


def _fill(cells: Cells, stained: np.ndarray) -> np.ndarray:
    """Close gaps of two cells and fill small holes, so that fat and lumina count as tissue."""
    gaps = ~_close(stained, 1)
    holes = pieces_where(
        gaps, lambda labels, count: (_areas_mm2(cells, labels, count) < MAX_HOLE_MM2) & ~reaches_border(labels, count)
    )
    return ~gaps | holes


def _areas_mm2(cells: Cells, labels: np.ndarray, count: int, cover: np.ndarray | None = None) -> np.ndarray:
    """The area of each label from 1, counting its cells in full or by their `cover` of 255."""
    areas = np.zeros(count + 1)
    for top in range(0, len(labels), BAND_CELLS):
        band = slice(top, top + BAND_CELLS)
        areas += np.bincount(labels[band].ravel(), None if cover is None else cover[band].ravel() / 255, count + 1)
    return areas[1:] * cells.um**2 / 1e6


def _scanned(overview: np.ndarray, glass: Colour | None) -> np.ndarray:
    """Pixels that are neither pure black nor, unless the glass is nearly so too, pure white."""
    red, green, blue = np.moveaxis(overview, 2, 0)
    scanned = (red | green | blue) > 0
    if glass is None or min(glass) < WHITE_LEVEL - FAINT_DARKNESS:
        scanned &= (red & green & blue) < 255
    return scanned


def _against_nearby_glass(darkness: np.ndarray, bare: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each cell's darkness into the shading of the `bare` glass beside it, if any, and the rest."""
    shading = spread(np.where(bare, darkness, np.uint8(255)), RIM_CELLS, np.minimum)
    shading[shading == 255] = 0
    return shading, np.maximum(darkness, shading) - shading


def _darker(overview: np.ndarray, glass: Colour, least: np.ndarray, side: int) -> np.ndarray:
    """Pixels that are darker than glass, in any channel, by their cell's `least`."""
    darker = np.zeros(overview.shape[:2], bool)
    for channel, level in enumerate(glass):
        darker |= overview[..., channel] <= _enlarge(level - least, side, overview)
    return darker


def _doubts(solid: np.ndarray, removed: np.ndarray, darkness: np.ndarray, glass: Colour | None) -> tuple[str, ...]:
    """Short reasons to check the mask by eye."""
    area = np.count_nonzero(solid)
    doubts = {
        "much ink or coverslip edge": np.count_nonzero(removed) > MUCH_REMOVED_SHARE * area,
        "no glass seen": glass is None and area > 0,
        "very faint tissue": np.count_nonzero(solid & (darkness < FAINT_TISSUE_DARKNESS)) > area / 2,
    }
    return tuple(doubt for doubt, holds in doubts.items() if holds)
