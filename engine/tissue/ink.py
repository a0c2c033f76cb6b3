"""Find pen ink in an overview, over glass and over tissue.

Stains come in every colour that pens do, so colour alone decides nothing. Ink is an even film of dye, drawn in strokes:
it is dark without being rough, whereas a stain is as uneven as the tissue that took it up. The search starts where
all the signs agree, and follows the stroke from there for as long as it stays smooth.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from slidewise.engine.tissue.cells import Cells, Pieces, close, enlarge, reduce, roughness
from slidewise.engine.tissue.glass import Glass

# Colours are in grey levels of 255. Darkness is how far the darkest channel lies below the glass.
FAINT_DARKNESS = 12  # fainter cells have no hue to speak of
INK_DARKNESS = 40
OPAQUE_LEVEL = 32  # no stain is this dark in every channel, so roughness there is that of a stroke's edges
BLACK_LEVEL = 75  # no channel of black ink is brighter, whatever lies under it
DIM_LEVEL = 125  # nor any channel of tissue seen through thin ink
DIM_TINT = 55  # and its channels differ by this much at most; those of a dark stain differ by more
PEN_BLUE = 110  # blue exceeds red by this much in blue ink, and never in haematoxylin
PEN_RED_LEVEL = 45  # dark blue ink lets less red through than this, and haematoxylin more
VIVID_BLUE = 70  # blue exceeds red by this much where blue ink lies over tissue
STROKE_CONTRAST = 25  # a stroke is this much darker than what lies on both sides of it

# Roughness as a share of darkness, at about 32 µm/px. Real ink has a median of 0.01 to 0.03, and tissue 0.09 or more.
SMOOTH = 0.025
FAIRLY_SMOOTH = 0.032
ROUGH = 0.08
SHOWN_THROUGH = 0.14  # that of tissue under ink, times the share of light that the ink lets through
MAX_SHOWN_THROUGH = 0.055  # under ink in a dull colour, which a stain may have too

MIN_STROKE_UM = 256  # a narrower one, unless its colour is beyond any stain's, may be a needle core
MAX_STROKE_UM = 4500
MIN_MARK_MM2 = 0.08  # smaller spots may be pigment or calcium
NEIGHBOURHOOD_UM = 160  # the radius within which smooth cells must be the majority
EDGE_UM = 64  # how far ink is followed beyond its smooth part
MIN_RED_STROKE_MM = 2.5  # blood is as red and as smooth as red ink, but lies in pools
MIN_RED_ELONGATION = 5  # length over mean width
GAP_UM = 130  # a dry pen leaves gaps up to twice as wide


@dataclass(frozen=True)
class Hues:
    """Masks of the cells that have the colour of a pen."""

    grey: np.ndarray  # black too
    blue: np.ndarray
    green: np.ndarray
    red: np.ndarray  # the red of ink on glass
    reddish: np.ndarray  # that of ink on tissue too, and of most blood

    @classmethod
    def of(cls, colour: np.ndarray, glass: Glass) -> "Hues":
        """Sort (3, h, w) colours by how much of each channel they absorb."""
        absorbed = glass.absorbed(colour)
        red, green, blue = absorbed
        darkness = absorbed.max(0)
        visible = darkness >= FAINT_DARKNESS
        is_red = visible & (3 * (green - red) >= 2 * darkness)
        return cls(
            grey=(visible & (darkness - absorbed.min(0) <= 4 + darkness // 8)) | (colour.max(0) < BLACK_LEVEL),
            blue=visible & (3 * (red - blue) >= darkness) & (10 * (green - red) <= green - blue),
            green=visible & (8 * (red - green) >= darkness) & (5 * (green - blue) <= darkness),
            # Eosin lets far more blue through than green, and DAB less.
            red=is_red & (5 * np.abs(green - blue) <= green - red),
            reddish=is_red & (3 * np.abs(green - blue) <= green - red + 12),
        )

    @property
    def cool(self) -> np.ndarray:
        """Every pen's colour but red."""
        return self.grey | self.blue | self.green


@dataclass(frozen=True)
class Ink:
    """Masks on the grid of the cells that were searched."""

    certain: np.ndarray
    possible: np.ndarray  # smoother than tissue usually is, and in the colour of a pen other than red


def find_ink(cells: Cells, glass: Glass) -> Ink:
    """The ink among cells of about 32 µm, the scale at which the limits of roughness were measured."""
    hues = Hues.of(cells.colour, glass)
    darkness = glass.absorbed(cells.colour).max(0).clip(1).astype(np.uint8)
    if not (cells.shrink(hues.cool | hues.red)).any():
        nothing = np.zeros(darkness.shape, bool)
        return Ink(nothing, nothing)
    unevenness = roughness(cells.colour)
    unevenness -= _noise(unevenness, darkness)
    unevenness /= darkness
    unevenness[cells.colour.max(0) < OPAQUE_LEVEL] = 0
    contrast = darkness - _surroundings(cells, darkness).astype(np.int16)
    in_stroke = (darkness >= INK_DARKNESS) & (contrast >= STROKE_CONTRAST)

    ink = _cool_ink(cells, hues, unevenness, contrast, in_stroke)
    over_tissue = darkness - contrast >= FAINT_DARKNESS
    ink |= _thin_green_ink(cells, ink & hues.green, hues.green & in_stroke & over_tissue)
    ink |= _red_ink(cells, hues, unevenness, in_stroke)
    return Ink(cells.grow(ink), _mostly(cells, unevenness <= ROUGH, hues.cool))


def _cool_ink(
    cells: Cells, hues: Hues, unevenness: np.ndarray, contrast: np.ndarray, in_stroke: np.ndarray
) -> np.ndarray:
    """Black, grey, blue and green ink."""
    coloured = hues.cool & in_stroke
    seeds = _mostly(cells, unevenness <= SMOOTH, coloured)
    brightest = cells.colour.max(0)
    blueness = cells.colour[2] - cells.colour[0]
    beyond_stains = (brightest < BLACK_LEVEL) | hues.green | (blueness >= PEN_BLUE)
    beyond_stains |= cells.colour[0] < PEN_RED_LEVEL
    if not (seeds & (beyond_stains | cells.shrink(coloured, MIN_STROKE_UM / 2))).any():
        return np.zeros_like(seeds)

    vivid = in_stroke & (hues.green | (blueness >= VIVID_BLUE))
    dimmed = in_stroke & (brightest < DIM_LEVEL) & (brightest - cells.colour.min(0) <= DIM_TINT)
    inky = vivid | dimmed | (hues.cool & (contrast >= FAINT_DARKNESS))
    limit = np.maximum(brightest * np.float32(SHOWN_THROUGH / 255), FAIRLY_SMOOTH)
    np.minimum(limit, MAX_SHOWN_THROUGH, out=limit, where=~vivid)
    film = Pieces(seeds | _mostly(cells, unevenness <= limit, inky), cells.um)
    ink = film.select(film.overlap(seeds) & (film.areas_mm2() >= MIN_MARK_MM2))
    return cells.grow_within(ink, inky, EDGE_UM)


def _thin_green_ink(cells: Cells, green_ink: np.ndarray, green_over_tissue: np.ndarray) -> np.ndarray:
    """Where a green stroke goes on over tissue. Green ink is so thin that it is as rough there as the tissue itself.

    No stain turns a broad band of a section green just where a green pen reaches it.
    """
    if not cells.shrink(green_ink).any():
        return np.zeros_like(green_ink)
    bands = cells.grow(cells.shrink(close(green_over_tissue, 1), EDGE_UM), EDGE_UM)
    pieces = Pieces(close(bands | green_ink, cells.count(GAP_UM)), cells.um)
    return cells.grow_within(pieces.select(pieces.overlap(green_ink)) & bands, green_over_tissue, EDGE_UM)


def _red_ink(cells: Cells, hues: Hues, unevenness: np.ndarray, in_stroke: np.ndarray) -> np.ndarray:
    """Red ink. One long, smooth stroke must show that a red pen was used before any red is taken for ink."""
    seeds = _mostly(cells, unevenness <= SMOOTH, hues.red & in_stroke)
    if not seeds.any():
        return seeds
    red = Pieces(hues.red & in_stroke, cells.um)
    if not (_are_strokes(red) & red.overlap(seeds)).any():
        return np.zeros_like(seeds)
    coloured = hues.reddish & in_stroke
    marks = Pieces(close(coloured, cells.count(GAP_UM)), cells.um)
    ink = marks.select(_are_strokes(marks) | marks.overlap(seeds))
    return cells.grow_within(ink, hues.reddish, EDGE_UM)


def _are_strokes(pieces: Pieces) -> np.ndarray:
    """Whether each piece is long and slender."""
    lengths = pieces.lengths_mm()
    return (lengths >= MIN_RED_STROKE_MM) & (lengths**2 >= MIN_RED_ELONGATION * pieces.areas_mm2())


def _mostly(cells: Cells, smooth: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The cells of `among` around which most of it is `smooth`. Its rim has no vote, since every edge is rough."""
    voters = cells.shrink(among)
    if not (voters & smooth).any():
        return np.zeros_like(among)
    votes = (voters & smooth).astype(np.int16) * 2 - voters
    radius = cells.count(NEIGHBOURHOOD_UM)
    for _ in range(2):
        padded = np.pad(votes, ((radius, radius), (0, 0)))
        votes = sum((padded[shift : shift + len(votes)] for shift in range(1, 2 * radius + 1)), padded[: len(votes)]).T
    return among & (votes > 0)


def _noise(rough: np.ndarray, darkness: np.ndarray) -> float:
    """The roughness of bare glass."""
    bare = rough[::4, ::4][darkness[::4, ::4] < FAINT_DARKNESS]
    return float(np.quantile(bare, 0.25)) if len(bare) else 0.0


def _surroundings(cells: Cells, darkness: np.ndarray) -> np.ndarray:
    """Each cell's darkness as it would be with everything as narrow as a stroke taken away."""
    side = 8
    opened = scipy.ndimage.grey_opening(reduce(darkness, side), cells.count(MAX_STROKE_UM / side) | 1, mode="nearest")
    return enlarge(opened, side, darkness.shape)
