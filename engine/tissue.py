"""Find the tissue in a slide's overview, judged against the slide's own glass. docs/tissue.md gives the rule."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from slidewise.engine import artefacts
from slidewise.engine.artefacts import Cells, pieces_where, spread

RULE_VERSION = 1  # part of a store's identity: raise it whenever a mask may change

CELL_UM = 32
GAP_UM = 64  # narrower gaps are closed
MAX_HOLE_MM2 = 0.05  # smaller holes, such as fat cells and lumina, are filled
MIN_PIECE_MM2 = 0.02  # smaller pieces are dust; a round fragment of 0.2 mm has 0.031

# Colours and grain are in grey levels of 255.
WHITE_LEVEL = 254  # absent regions, or glass that the scanner clipped
GLASS_LEVEL = 170  # no channel of glass is darker
GLASS_LEVEL_BESIDE_WHITE = 200
GLASS_IMPURITY = 24  # the most that its tint and twice its grain add up to
GLASS_SHADING = 12  # its colour is taken from cells this close to the brightest
CLEAR_DARKNESS = 50  # beyond any vignetting
FAINT_DARKNESS = 3
STAIN_TINT = 8
TISSUE_GRAIN = 1.5  # above twice the grain of glass

MIN_GLASS_SHARE = 0.005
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
    darkness = shade.max(0)

    margins = artefacts.black_margins(cells)
    coloured = artefacts.pen_coloured(shade, cells.colour)
    ink = artefacts.pen_ink(cells, coloured & (darkness >= artefacts.INK_DARKNESS) & ~margins, glass_grain) & ~margins
    allowed = ~(ink | margins)
    stained = allowed & _stained(cells, shade, glass_grain) if glass else allowed
    del shade
    solid = _fill(cells, stained) & allowed
    lines = artefacts.thin_lines(cells, solid, coloured)
    solid &= ~lines

    mask = _trim(overview, cells, solid, side, glass, glass_grain)
    cover = _reduce(mask * np.uint8(255), side)
    # A crop smaller than a fragment may still be all tissue.
    least_mm2 = min(MIN_PIECE_MM2, mask.size * mpp**2 / 1e6 / 4)
    solid = _pieces_of_at_least(least_mm2, cells, solid, cover * cells.grow(stained))
    mask &= _enlarge(solid, side, overview)
    removed = ink | lines
    return Tissue(mask, _enlarge(removed, side, overview), glass, _doubts(solid, removed, darkness, glass))


def _reduce(image: np.ndarray, side: int) -> np.ndarray:
    """Pixels to cells: the mean of each square."""
    return np.asarray(Image.fromarray(image).reduce(side))


def _enlarge(mask: np.ndarray, side: int, overview: np.ndarray) -> np.ndarray:
    """Cells to pixels."""
    height, width = overview.shape[:2]
    return mask.repeat(side, 1)[:, :width].repeat(side, 0)[:height]


def _average(overview: np.ndarray, side: int, mpp: float) -> Cells:
    """Each cell's colour, and its grain: how much a closing about one cell wide brightens it."""
    image = Image.fromarray(overview)
    grey = np.asarray(image.convert("L"))
    colour = np.array([np.asarray(band) for band in image.reduce(side).split()], np.int16)
    del image
    closed = spread(spread(grey, side // 2, np.maximum), side // 2, np.minimum)
    return Cells(colour, _reduce(closed - grey, side), side * mpp)


def _find_glass(cells: Cells) -> tuple[Colour | None, float]:
    """The colour and grain of the brightest plain, near-grey region; pure white counts only if there is no other."""
    low = cells.colour.min(0)
    white = low >= WHITE_LEVEL
    much_white = np.count_nonzero(cells.shrink(white)) > MIN_GLASS_SHARE * white.size
    plain = cells.colour.max(0) - low + 2 * cells.grain.astype(np.int16) <= GLASS_IMPURITY
    glass = cells.shrink(plain & ~white & (low >= (GLASS_LEVEL_BESIDE_WHITE if much_white else GLASS_LEVEL)))
    if np.count_nonzero(glass) <= MIN_GLASS_SHARE * np.count_nonzero(~white):
        return (WHITE if much_white or white.all() else None), 0.0
    glass &= low >= _quantile(low[glass], 0.98) - GLASS_SHADING
    red, green, blue = (_quantile(channel[glass], 0.5) for channel in cells.colour)
    return (red, green, blue), float(cells.grain[glass].mean())


def _quantile(levels: np.ndarray, share: float) -> int:
    """A quantile of grey levels, from at most about 100,000 of them."""
    counts = np.bincount(levels[:: 1 + len(levels) // 100_000]).cumsum()
    return int(np.searchsorted(counts, share * counts[-1]))


def _stained(cells: Cells, shade: np.ndarray, glass_grain: float) -> np.ndarray:
    """Cells much darker than glass, or a little darker and either tinted or grainy: shading is grey and smooth."""
    darkness = shade.max(0)
    tinted = darkness - np.maximum(shade.min(0), 0) >= round(STAIN_TINT + 2 * glass_grain)
    grainy = cells.grain > int(TISSUE_GRAIN + 2 * glass_grain)
    return (darkness >= CLEAR_DARKNESS) | ((darkness >= FAINT_DARKNESS) & (tinted | grainy))


def _fill(cells: Cells, stained: np.ndarray) -> np.ndarray:
    """Close narrow gaps and fill small holes, so that fat and lumina count as tissue."""
    gaps = ~cells.shrink(cells.grow(stained, GAP_UM / 2), GAP_UM / 2)
    # A crop's glass may be smaller than a hole.
    return ~_pieces_of_at_least(min(MAX_HOLE_MM2, gaps.size * cells.um**2 / 1e6 / 20), cells, gaps)


def _pieces_of_at_least(mm2: float, cells: Cells, mask: np.ndarray, cover: np.ndarray | None = None) -> np.ndarray:
    """The pieces of `mask` with that area, counting each cell in full or by its `cover` of 255."""

    def is_large(labels: np.ndarray, count: int) -> np.ndarray:
        areas = np.bincount(labels[mask], None if cover is None else cover[mask] / 255, count + 1)
        return areas[1:] * cells.um**2 / 1e6 >= mm2

    return pieces_where(mask, is_large)


def _trim(
    overview: np.ndarray, cells: Cells, solid: np.ndarray, side: int, glass: Colour | None, glass_grain: float
) -> np.ndarray:
    """The pixels of `solid`, less the glass in its outermost cells and whatever is pure black or absent."""
    red, green, blue = (np.ascontiguousarray(overview[..., channel]) for channel in range(3))
    mask = _enlarge(solid, side, overview)
    mask &= (red | green | blue) > 0
    if glass is None or min(glass) < WHITE_LEVEL - GLASS_SHADING / 2:
        mask &= (red & green & blue) < 255
    if glass:
        inside = _enlarge(cells.shrink(solid), side, overview)
        for channel, level in zip((red, green, blue), glass, strict=True):
            inside |= channel <= level - round(FAINT_DARKNESS + 2 * glass_grain)
        mask &= inside
    return mask


def _doubts(solid: np.ndarray, removed: np.ndarray, darkness: np.ndarray, glass: Colour | None) -> tuple[str, ...]:
    """Short reasons to check the mask by eye."""
    area = np.count_nonzero(solid)
    doubts = {
        "much ink or coverslip edge": np.count_nonzero(removed) > MUCH_REMOVED_SHARE * area,
        "no glass seen": glass is None and area > 0,
        "very faint tissue": np.count_nonzero(solid & (darkness < FAINT_TISSUE_DARKNESS)) > area / 2,
    }
    return tuple(doubt for doubt, holds in doubts.items() if holds)
